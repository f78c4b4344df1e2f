"""Keeps the global batch the same at every size of a job."""

from __future__ import annotations

import math
from typing import NamedTuple

from muster_runtime.environment import find_place
from muster_runtime.sizes import MOST_SIZES, SizeLimit, divisors

# The sizes at which the script's latest split works, for its handler to report.
latest_limit: SizeLimit | None = None


class BatchSplit(NamedTuple):
    per_device: int
    accumulation: int


def split_batch(
    global_batch: int,
    max_per_device: int | None = None,
    *,
    world_size: int | None = None,
    tolerance: float = 0,
) -> BatchSplit:
    """The largest batch for each process, and how many to accumulate, that make `global_batch` in all.

    max_per_device: the most samples that fit in a device at once.
    world_size: how many processes train. By default, what the environment says.
    tolerance: the fraction by which the total may be off, at a size that does not divide it.
    """
    ranks = find_place(None, None, None).world_size if world_size is None else world_size
    most = global_batch if max_per_device is None else max_per_device
    for name, number in (("global_batch", global_batch), ("max_per_device", most), ("world_size", ranks)):
        if not isinstance(number, int) or number < 1:
            raise ValueError(f"{name} must be a whole number, 1 or more, not {number!r}")
    if not isinstance(tolerance, (int, float)) or not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be a fraction from 0 up to 1, not {tolerance!r}")

    if world_size is None:
        global latest_limit
        sizes = {*divisors(global_batch), ranks, *range(1, MOST_SIZES)}
        working = sorted(size for size in sizes if _shares(global_batch, size, tolerance))
        latest_limit = SizeLimit(working, f"its global batch is {global_batch}")
    shares = _shares(global_batch, ranks, tolerance)
    if not shares:
        raise ValueError(
            f"a global batch of {global_batch} cannot be split evenly among {ranks} processes; "
            "use a multiple of every size that the job may have, or raise tolerance"
        )
    # Fewest passes first: the nearest share may be a prime, which would go through one sample at a time.
    splits = (_largest_batches(share, most) for share in shares)
    return min(splits, key=lambda split: (split.accumulation, abs(math.prod(split) * ranks - global_batch)))


def _shares(global_batch: int, ranks: int, tolerance: float) -> range:
    allowed = tolerance * global_batch if global_batch % ranks else 0
    return range(
        max(math.ceil((global_batch - allowed) / ranks), 1), int((global_batch + allowed) / ranks) + 1
    )


def _largest_batches(share: int, most: int) -> BatchSplit:
    per_device = next(size for size in range(min(share, most), 0, -1) if share % size == 0)
    return BatchSplit(per_device, share // per_device)
