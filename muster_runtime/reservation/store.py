"""Who has registered."""

from __future__ import annotations

import threading
from typing import Any, Hashable

from muster_runtime.errors import MusterError


class ReservationError(MusterError):
    pass


class Reservations:
    """A thread-safe list of `required` registrations, in order of arrival.

    A repeat counts once. So does an `executor_id`: a retried task replaces its earlier registration,
    until the list is complete and can no longer change.
    """

    def __init__(self, required: int) -> None:
        self.required = required
        self.lock = threading.Condition()
        self._by_identity: dict[Hashable, Any] = {}

    @property
    def reservations(self) -> list[Any]:
        return self.get()

    def add(self, meta: Any) -> None:
        has_id = isinstance(meta, dict) and "executor_id" in meta
        identity = has_id, _hashable(meta["executor_id"] if has_id else meta)
        with self.lock:
            if not self.done():
                self._by_identity[identity] = meta
                self.lock.notify_all()
            elif identity not in self._by_identity or self._by_identity[identity] != meta:
                raise ReservationError(f"all {self.required} reservations have been made")

    def done(self) -> bool:
        return self.remaining() <= 0

    def get(self) -> list[Any]:
        with self.lock:
            return list(self._by_identity.values())

    def remaining(self) -> int:
        with self.lock:
            return self.required - len(self._by_identity)

    def describe(self) -> str:
        """How far the rendezvous has got, naming who is missing if executors are numbered from 0."""
        present = self.get()
        summary = f"{len(present)} of {self.required} have registered"
        ids = [meta.get("executor_id") if isinstance(meta, dict) else None for meta in present]
        if ids and all(isinstance(number, int) and 0 <= number < self.required for number in ids):
            missing = sorted(set(range(self.required)).difference(ids))
            return f"{summary}; missing executors: {_abridged(missing)}"
        return f"{summary}: {_abridged(present)}" if present else summary


def _abridged(values: list[Any]) -> str:
    shown = ", ".join(repr(value)[:100] for value in values[:20])
    return shown if len(values) <= 20 else f"{shown} and {len(values) - 20} more"


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return tuple(map(_hashable, value))
    return value
