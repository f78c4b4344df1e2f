"""Data loaders: what is inside the one that Accelerate prepares, and one that deals its batches anew."""

from __future__ import annotations

from itertools import chain, islice
from typing import Any, Callable, Iterable, Iterator, List, Tuple

from accelerate.data_loader import BatchSamplerShard, SeedableRandomSampler
from torch.utils.data import DataLoader

from muster_runtime.trainers.dealing import BatchPlan, Share, in_order_taken

# One rank's part of the micro-batches that the first size's ranks would have taken together.
Turn = List[Tuple[Share, Any]]

LOADER_SETTINGS = (
    "collate_fn",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "worker_init_fn",
)


def batch_sampler_of(loader: Any) -> Any:
    """The one that makes the batches of all ranks, if there is one."""
    sampler = getattr(loader, "batch_sampler", None)
    return sampler.batch_sampler if isinstance(sampler, BatchSamplerShard) else sampler


def sampler_of(loader: Any) -> Any:
    return getattr(batch_sampler_of(loader), "sampler", None)


def is_seeded_by_epoch(sampler: Any) -> bool:
    return isinstance(sampler, SeedableRandomSampler)


def like(loader: Any, batch_sampler: Iterable[list[int]]) -> DataLoader[Any]:
    settings = {name: getattr(loader, name) for name in LOADER_SETTINGS}
    return DataLoader(loader.dataset, batch_sampler=batch_sampler, **settings)


def batches_at(ranks: int, batch_sampler: Any) -> list[list[int]]:
    """One pass, in the order in which that many ranks would take it, padded or cut as for them."""
    drawn = _Drawn(batch_sampler)
    if ranks == 1:
        return list(drawn)
    return in_order_taken([list(BatchSamplerShard(drawn, ranks, rank)) for rank in range(ranks)])


class Lazily:
    """A batch sampler that draws its order when the loader first asks, as the one that it replaces would."""

    def __init__(self, make: Callable[[], Iterable[list[int]]]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[list[int]]:
        yield from self._make()


class DealtLoader:
    """Is as long as the first size's loader was, and gives this rank's shares of each of its turns."""

    def __init__(self, loader: Any, plan: BatchPlan, size: int, rank: int) -> None:
        self._plan, self._size, self._rank = plan, size, rank
        self.batch_sampler = batch_sampler_of(loader)
        self._first_turn = 0
        self._loader = like(loader, Lazily(self._own_batches))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __len__(self) -> int:
        return len(BatchSamplerShard(self.batch_sampler, self._plan.ranks))

    def __iter__(self) -> Iterator[Turn]:
        return self.turns_from(0)

    def set_epoch(self, epoch: int) -> None:
        """Behind several ranks' shards, an older Accelerate leaves the sampler to count its passes."""
        if self._plan.ranks == 1 and is_seeded_by_epoch(sampler := sampler_of(self)):
            sampler.set_epoch(epoch)

    def turns_from(self, first: int) -> Iterator[Turn]:
        self._first_turn = first
        batches = iter(self._loader)
        batches = chain(list(islice(batches, 1)), batches)  # every rank draws the order now
        for turn in range(first, len(self)):
            yield [(share, next(batches)) for share in self._shares(turn)]

    def _own_batches(self) -> Iterator[list[int]]:
        batches = batches_at(self._plan.ranks, self.batch_sampler)
        turns = range(self._first_turn, len(self))
        return (batches[share.number] for turn in turns for share in self._shares(turn))

    def _shares(self, turn: int) -> list[Share]:
        numbers = range(turn * self._plan.ranks, (turn + 1) * self._plan.ranks)
        shares = (self._plan.share(number, self._size, self._rank) for number in numbers)
        return [share for share in shares if share]


class _Drawn(List[List[int]]):
    """One pass of a batch sampler, which can be gone through again."""

    def __init__(self, batch_sampler: Any) -> None:
        super().__init__(batch_sampler)
        self.batch_size, self.drop_last = batch_sampler.batch_size, batch_sampler.drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return (list(batch) for batch in super().__iter__())  # a shard pads its last batch in place
