"""Which rank trains on which micro-batch, when a run goes on at another size than it began with.

An epoch's micro-batches are built as the first size would build them, and listed in the order in which it
would take them: every rank's first, then every rank's second. Each step's are then dealt out like cards.
"""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence, TypeVar

Batch = TypeVar("Batch")


class BatchPlan(NamedTuple):
    """How the first attempt made a step. `BatchPlan(*stored)` reads it back from JSON."""

    ranks: int
    batch_size: int
    accumulation: int

    @property
    def micro_batches(self) -> int:
        """How many make a full step, over all ranks."""
        return self.ranks * self.accumulation

    @property
    def global_batch(self) -> int:
        return self.micro_batches * self.batch_size

    def sizes(self, *, split: bool = False) -> list[int]:
        """The sizes at which all ranks have equal work in a full step. With `split`, ranks may share one
        micro-batch, which is exact only if its samples do not affect each other."""
        shared = [self.micro_batches * pieces for pieces in divisors(self.batch_size)[1:]] if split else []
        return divisors(self.micro_batches) + shared

    def pieces(self, size: int) -> int:
        """How many ranks share each micro-batch."""
        if size not in self.sizes(split=True):
            raise ValueError(f"a step of {self} cannot be dealt evenly to {size} ranks")
        return max(size // self.micro_batches, 1)

    def turns(self, size: int) -> int:
        """How many passes each rank makes in a full step: the accumulation at that size."""
        return self.micro_batches * self.pieces(size) // size

    def share(self, number: int, size: int, rank: int) -> Share | None:
        """What `rank` gets of the micro-batch with that number in the epoch, if anything."""
        pieces = self.pieces(size)
        if number % (size // pieces) != rank // pieces:
            return None
        return Share(number, number % self.ranks, rank % pieces, pieces)

    def deal(self, count: int, size: int, rank: int) -> Iterator[list[Share]]:
        """The shares of `rank` in each step of an epoch of `count` micro-batches.

        In a short last step, it may get fewer than other ranks, or none.
        """
        for start in range(0, count, self.micro_batches):
            numbers = range(start, min(start + self.micro_batches, count))
            shares = (self.share(number, size, rank) for number in numbers)
            yield [share for share in shares if share is not None]


class Share(NamedTuple):
    """One rank's piece of a micro-batch."""

    number: int  # of the micro-batch in its epoch
    first_rank: int  # the rank that would have had it at the first size
    piece: int
    pieces: int

    def rows(self, length: int) -> slice:
        """Its part of a micro-batch of `length` samples. That of a short micro-batch may be empty."""
        return slice(
            _rounded_up(length * self.piece, self.pieces), _rounded_up(length * (self.piece + 1), self.pieces)
        )


def in_order_taken(by_rank: Sequence[Sequence[Batch]]) -> list[Batch]:
    """An epoch's micro-batches by number, from those of each rank of the first size."""
    if len({len(batches) for batches in by_rank}) > 1:
        raise ValueError("the ranks have different numbers of micro-batches")
    return [batch for turn in zip(*by_rank) for batch in turn]


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _rounded_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
