"""Passes over batches without loading them, where loading them would leave no trace."""

from __future__ import annotations

from collections import deque
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from muster_runtime.trainers.lightning.loaders import DealtPass
from muster_runtime.trainers.torch_random import RandomState


class DrawWatch:
    """Stands in for a loader's `collate_fn`, to see whether its workers draw random numbers."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._collate = loader.collate_fn
        self._last: bytes | None = None
        self._counts = torch.zeros(2, dtype=torch.int64).share_memory_()  # batches that did not, and did
        loader.collate_fn = self

    def detach(self, loader: DataLoader[Any]) -> None:
        loader.collate_fn = self._collate

    @property
    def draws_nothing(self) -> bool:
        return bool(self._counts[0] and not self._counts[1])

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if get_worker_info():
            last, self._last = self._last, RandomState().digest()
            if last:
                self._counts[int(last != self._last)] += 1
        return batch


def skip(iterator: Any, most: int) -> int:
    """Returns how many it has skipped. It leaves those that workers have been asked for, and one more."""
    dealt = iterator if isinstance(iterator, DealtPass) else None
    inner, stride, each = (dealt.batches, dealt.stride, dealt.turns) if dealt else (iterator, 1, 1)
    if not hasattr(inner, "_sampler_iter"):
        return 0
    asked_for = getattr(inner, "_send_idx", 0) - getattr(inner, "_rcvd_idx", 0)
    rounds = max(int(most // stride - asked_for - 1), 0)
    deque(islice(inner._sampler_iter, rounds * each), maxlen=0)
    if dealt:
        dealt.number += rounds * stride
    return rounds * stride
