"""A pool of threads that reconciles things. Each is in one thread at a time, and requests for it merge."""

import heapq
import itertools
import logging
import math
import threading
import time
from typing import Protocol

from muster.errors import MusterError

LONGEST_RETRY_SECONDS = 5.0
logger = logging.getLogger(__name__)


class Reconcilable(Protocol):
    def reconcile(self) -> float | None:
        """Returns in how many seconds to look again, even if nothing changes."""


class Work:
    def __init__(self, threads: int) -> None:
        self._change = threading.Condition()
        self._heap: list[tuple[float, int, Reconcilable]] = []
        self._due: dict[Reconcilable, float] = {}
        self._busy: set[Reconcilable] = set()
        self._failures: dict[Reconcilable, int] = {}
        self._tickets = itertools.count()
        self._closed = False
        for _ in range(threads):
            threading.Thread(target=self._serve, name="reconcile", daemon=True).start()

    def add(self, item: Reconcilable, delay: float = 0) -> None:
        due = time.monotonic() + delay
        with self._change:
            if due < self._due.get(item, math.inf):
                self._due[item] = due
                self._push(item)

    def close(self) -> None:
        with self._change:
            self._closed = True
            self._change.notify_all()

    def _push(self, item: Reconcilable) -> None:
        if item in self._due and item not in self._busy:
            heapq.heappush(self._heap, (self._due[item], next(self._tickets), item))
            self._change.notify()

    def _serve(self) -> None:
        while (item := self._take()) is not None:
            delay = self._reconcile(item)
            with self._change:
                if delay is not None:
                    self.add(item, delay)
                self._busy.remove(item)
                self._push(item)

    def _take(self) -> Reconcilable | None:
        with self._change:
            while not self._closed:
                wait = self._heap[0][0] - time.monotonic() if self._heap else None
                if wait is None or wait > 0:
                    self._change.wait(wait)
                    continue
                due, _, item = heapq.heappop(self._heap)
                if self._due.get(item) == due and item not in self._busy:  # else an earlier request won
                    del self._due[item]
                    self._busy.add(item)
                    if self._heap:
                        self._change.notify()  # someone else must now wait for the next
                    return item
        return None

    def _reconcile(self, item: Reconcilable) -> float | None:
        failures = self._failures.pop(item, 0)
        try:
            return item.reconcile()
        except Exception as error:
            if not failures:
                logger.warning(
                    "%s: %s. Trying again.", item, error, exc_info=not isinstance(error, MusterError)
                )
            self._failures[item] = failures + 1
            return min(0.2 * (failures + 1) ** 2, LONGEST_RETRY_SECONDS)
