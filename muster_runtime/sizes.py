"""The sizes at which a run goes on as it would have. A size here counts processes, not replicas."""

from __future__ import annotations

import os
from typing import Iterable, NamedTuple

MOST_SIZES = 1024  # as many as an agent passes on


class SizeLimit(NamedTuple):
    sizes: list[int]
    reason: str  # a clause, such as "its global batch is 16"


def divisors(number: int) -> list[int]:
    small = [size for size in range(1, int(number**0.5) + 2) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


def combined(limits: Iterable[SizeLimit | None]) -> SizeLimit | None:
    given = sorted((limit for limit in limits if limit), key=lambda limit: len(limit.sizes))
    if not given:
        return None
    sizes, reasons = set(given[0].sizes), [given[0].reason]
    for limit in given[1:]:
        if not sizes.issubset(limit.sizes):
            sizes.intersection_update(limit.sizes)
            reasons.append(limit.reason)
    return SizeLimit(sorted(sizes)[:MOST_SIZES], ", and ".join(reasons))


def batch_is_fixed() -> bool:
    """False if the job has said `fixed_batch: false`."""
    return os.environ.get("MUSTER_FIXED_BATCH") != "off"
