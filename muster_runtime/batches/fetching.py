"""Turns the places of a rank's samples into batches, in the form that suits the dataset."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from itertools import tee
from typing import Any, Iterable, Iterator


def is_indexed(dataset: Any) -> bool:
    kinds = {kind.__name__ for kind in type(dataset).__mro__}
    return hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and "IterableDataset" not in kinds


def fetch(dataset: Any, parts: Iterable[list[int]], seed: int, options: Mapping[str, Any]) -> Iterator[Any]:
    if options or _is_torch_dataset(dataset):
        return _load(dataset, parts, seed, options)
    if hasattr(dataset, "shape"):
        rows = getattr(dataset, "iloc", dataset)
        return (rows[part] if part else rows[:0] for part in parts)
    return ([dataset[place] for place in part] for part in parts)


def collate(dataset: Any, part: list[Any], whole: list[Any], options: Mapping[str, Any]) -> Any:
    """For samples that were read from a stream."""
    if not (options or _is_torch_dataset(dataset)):
        return part
    batch = (options.get("collate_fn") or sys.modules["torch"].utils.data.default_collate)(part or whole[:1])
    return batch if part else _emptied(batch)


def _is_torch_dataset(dataset: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(dataset, torch.utils.data.Dataset)


def _load(dataset: Any, parts: Iterable[list[int]], seed: int, options: Mapping[str, Any]) -> Iterator[Any]:
    import torch

    to_load, loaded = tee(parts)
    # With its own generator, a loader that is made again on resuming leaves the global one alone.
    options = {"generator": torch.Generator().manual_seed(seed), **options}
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=(part or [0] for part in to_load), **options)
    for batch, part in zip(loader, loaded):
        yield batch if part else _emptied(batch)


def _emptied(batch: Any) -> Any:
    """A batch of one, without its sample: a rank that has none must still take the step."""
    if isinstance(batch, Mapping):
        return {name: _emptied(value) for name, value in batch.items()}
    if isinstance(batch, (list, tuple)) and not isinstance(batch[0], (str, bytes)):
        return [_emptied(value) for value in batch]
    return batch[:0]
