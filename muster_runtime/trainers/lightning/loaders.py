"""Loaders that give a rank its part of the batches which the ranks of the first size would have had."""

from __future__ import annotations

import copy
from itertools import islice
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)


class Recipe(NamedTuple):
    """How a loader made its batches at the first size. `Recipe(*stored)` reads it back from JSON."""

    batch_size: int
    drop_last: bool
    shuffle: bool
    # The seed of its DistributedSampler. Without one it read all the data, and shuffled as it saw fit.
    seed: int | None
    trim: bool = False  # the sampler cut the data to a multiple of the ranks, and did not pad it

    @classmethod
    def of(cls, loader: Any) -> Recipe | None:
        if not has_plain_order(loader):
            return None
        batches = loader.batch_sampler
        sampler = batches.sampler
        if isinstance(sampler, DistributedSampler):
            return cls(
                batches.batch_size, batches.drop_last, sampler.shuffle, sampler.seed, sampler.drop_last
            )
        return cls(batches.batch_size, batches.drop_last, isinstance(sampler, RandomSampler), None)


def has_plain_order(loader: Any) -> bool:
    """Whether it takes each sample of a dataset once, in an order and in batches that PyTorch decides."""
    if isinstance(loader, DealtLoader):
        return True
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    inherited = ("__iter__", "__len__", "_get_iterator")
    if any(getattr(type(loader), name) is not getattr(DataLoader, name) for name in inherited):
        return False
    if type(loader.batch_sampler) is not BatchSampler or not getattr(loader, "in_order", True):
        return False
    sampler = loader.batch_sampler.sampler
    if type(sampler) is RandomSampler and (sampler.replacement or len(sampler) != len(loader.dataset)):
        return False
    return type(sampler) in (RandomSampler, SequentialSampler, DistributedSampler)


class Seat(NamedTuple):
    """A rank's place at a size that divides the first size, or is a multiple of it."""

    first_size: int
    size: int
    rank: int

    @property
    def first_ranks(self) -> Sequence[int]:
        """The ranks of the first size whose work this one does."""
        return range(self.rank % self.first_size, self.first_size, self.size)

    @property
    def stride(self) -> int:
        """How many ranks share the work of each of those, by taking its accumulated batches in turn."""
        return max(self.size // self.first_size, 1)

    @property
    def offset(self) -> int:
        return self.rank // self.first_size


class DealtLoader:
    """Has the first size's length, so that all which Lightning counts in batches keeps its meaning.

    With fewer ranks, each batch stands for several: the others wait in `others`. With more ranks, a rank
    trains on one batch of every `stride`, and is given the same one again for the rest.
    """

    def __init__(
        self, loader: Any, recipe: Recipe, seat: Seat, stride: int, agree: Callable[[Any], Any]
    ) -> None:
        self.others: list[Any] = []
        self.sampler = _DealtBatches(loader, recipe, seat, stride, agree)
        self.batch_size = recipe.batch_size
        self.loader = copy.copy(loader)
        vars(self.loader).update(batch_sampler=self.sampler, _iterator=None)  # DataLoader forbids setattr

    def __getattr__(self, name: str) -> Any:
        if name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    @property
    def worker_init_fn(self) -> Any:
        return self.loader.worker_init_fn

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:
        self.loader.worker_init_fn = function

    def __len__(self) -> int:
        return self.sampler.per_first_rank

    def __iter__(self) -> Iterator[Any]:
        return DealtPass(self, self.sampler)


class DealtPass:
    def __init__(self, dealt: DealtLoader, indices: _DealtBatches) -> None:
        loader = dealt.loader
        self.batches = iter(loader)
        self.stride, self.turns = indices.stride, len(indices.samplers)
        self.number = 0
        self._dealt, self._indices = dealt, indices
        self._ahead = loader.num_workers and loader.num_workers * loader.prefetch_factor
        self._own = None

    def __iter__(self) -> DealtPass:
        return self

    def __next__(self) -> Any:
        if self.number == len(self._dealt):
            raise StopIteration
        if self.number % self.stride == 0:
            self._own, *self._dealt.others = [next(self.batches) for _ in range(self.turns)]
        self._indices.note_request(self.number + self._ahead)
        self.number += 1
        return self._own


class _DealtBatches:
    """The indices of each micro-batch that a rank loads, in order."""

    def __init__(
        self, loader: Any, recipe: Recipe, seat: Seat, stride: int, agree: Callable[[Any], Any]
    ) -> None:
        self.stride, self._offset = stride, seat.offset % stride
        self._recipe = recipe
        self._passes: list[Iterator[int]] = []
        # A lone rank's shuffle comes from its random state, which rank 0 carries on.
        self._agree = agree if recipe.seed is None and recipe.shuffle else list
        self.samplers = [self._sampler(loader, seat.first_size, rank) for rank in seat.first_ranks]
        self.per_first_rank = len(BatchSampler(self.samplers[0], recipe.batch_size, recipe.drop_last))

    def set_epoch(self, epoch: int) -> None:
        for sampler in self.samplers:
            if isinstance(sampler, DistributedSampler):
                sampler.set_epoch(epoch)

    def note_request(self, number: int) -> None:
        """A RandomSampler draws once more if it is read to its end, so do that when the first size would."""
        if (number + 1) * self._recipe.batch_size > len(self.samplers[0]):
            for each in self._passes:
                next(each, None)

    def __len__(self) -> int:
        return len(range(0, self.per_first_rank, self.stride)) * len(self.samplers)

    def __iter__(self) -> Iterator[list[int]]:
        self._passes = [iter(sampler) for sampler in self.samplers]
        orders = [self._agree(list(islice(each, len(self.samplers[0])))) for each in self._passes]
        size = self._recipe.batch_size
        for start in range(0, self.per_first_rank, self.stride):
            number = min(start + self._offset, self.per_first_rank - 1)  # past the end it will weigh nothing
            for order in orders:
                yield order[number * size : (number + 1) * size]

    def _sampler(self, loader: Any, size: int, rank: int) -> Any:
        recipe, dataset = self._recipe, loader.dataset
        if recipe.seed is not None:
            return DistributedSampler(dataset, size, rank, recipe.shuffle, recipe.seed, recipe.trim)
        if recipe.shuffle:
            own = getattr(loader.batch_sampler.sampler, "generator", loader.generator)
            return RandomSampler(dataset, generator=own)
        return SequentialSampler(dataset)
