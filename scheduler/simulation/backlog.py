"""Keeps the tail of a long line out of snapshots, so that a pass does not grow with the backlog.

Every policy takes identical jobs that have never run in order of arrival. While the last one shown gets no
room, those behind it would get none either.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from scheduler.core import JobView

SHOWN = 4


class Backlog:
    def __init__(self) -> None:
        self._hidden: dict[JobView, deque[JobView]] = {}
        self._shown: dict[JobView, list[int]] = {}
        self._likeness: dict[int, JobView] = {}

    def arrive(self, job: JobView) -> list[JobView]:
        """The job, if it is to be shown."""
        likeness = replace(job, id=0, submitted_at=0.0)
        self._hidden.setdefault(likeness, deque()).append(job)
        return self._show(likeness, SHOWN)

    def widen(self, given_room: Iterable[int]) -> list[JobView]:
        """More jobs to show, if a plan reached the last shown of some line. It must then be made again."""
        reached = [
            likeness
            for job in given_room
            if (likeness := self._likeness.get(job)) and self._shown[likeness][-1] == job
        ]
        return [job for likeness in reached for job in self._show(likeness, 2 * len(self._shown[likeness]))]

    def started(self, job: int) -> list[JobView]:
        """The job, if any, that is shown in place of one that has started."""
        if (likeness := self._likeness.pop(job, None)) is None:
            return []
        self._shown[likeness].remove(job)
        return self._show(likeness, SHOWN)

    def _show(self, likeness: JobView, count: int) -> list[JobView]:
        hidden, shown = self._hidden[likeness], self._shown.setdefault(likeness, [])
        jobs = [hidden.popleft() for _ in range(min(count - len(shown), len(hidden)))]
        for job in jobs:
            shown.append(job.id)
            self._likeness[job.id] = likeness
        return jobs
