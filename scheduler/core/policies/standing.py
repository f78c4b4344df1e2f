"""goodput's order: priority, then the queue's share, then least service, eased by time spent waiting."""

import heapq
import math
from collections.abc import Iterator

from scheduler.core import service
from scheduler.core.draft import Draft
from scheduler.core.model import WHOLE_GPU, JobView, total_gpu_milli

# Service counts in bands, each this many times the last, so two jobs trade places ever more rarely.
BAND_RATIO = 3.0
# Every job is taken to have run this long already, which puts a narrow newcomer before a wide one.
HEAD_START = 600.0


class Standing:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._bands: dict[int, int] = {}

    def band(self, job: JobView) -> int:
        """Lower goes first. It has no floor, so a job that waits long enough comes before any newcomer."""
        if (band := self._bands.get(job.id)) is None:
            attained, ease = self._service(job)
            band = self._bands[job.id] = math.floor(math.log(attained / ease, BAND_RATIO))
        return band

    def _service(self, job: JobView) -> tuple[float, float]:
        """GPU-seconds that count against the job, and what its waiting divides them by."""
        now, gpus = self._draft.now, job.gpu_milli() / WHOLE_GPU
        ran = service.run_seconds(job, now)
        attained = service.gpu_seconds(job, now) + gpus * HEAD_START if gpus else ran + HEAD_START
        return attained, 1 + max(now - job.submitted_at - ran, 0) / self._draft.settings.ageing

    def leaves_band_at(self, job: JobView, band: int) -> float:
        """When a running job will have risen out of the band."""
        attained, ease = self._service(job)
        rate = total_gpu_milli(job.slots) / WHOLE_GPU or 1.0
        return self._draft.now + (BAND_RATIO ** (band + 1) * ease - attained) / rate + 1

    def drops_a_band_at(self, job: JobView) -> float:
        """When a waiting job will have aged into the band below."""
        attained, ease = self._service(job)
        return (
            self._draft.now
            + (attained / BAND_RATIO ** self.band(job) - ease) * self._draft.settings.ageing
            + 1
        )

    def outranks(self, job: JobView, holder: JobView) -> bool:
        """Whether the holder has had more service, or as much and only got in by overtaking the job."""
        if self.band(holder) != self.band(job):
            return self.band(holder) > self.band(job)
        placed_at = holder.placed_at if holder.slots else self._draft.now
        return (holder.submitted_at, holder.id) > (
            job.submitted_at,
            job.id,
        ) and placed_at >= job.waiting_since

    def line(self) -> Iterator[JobView]:
        """The waiting jobs in order. Each one placed counts against its queue before the next is chosen."""
        draft = self._draft
        lines: dict[str, list[tuple[int, bool, int, float, int]]] = {}
        for job in draft.waiting:
            priority = draft.promised.get(job.id)
            rank = (-job.priority, True) if priority is None else (-priority, False)
            if priority is not None and job.target is not None:
                # A job that is restarting goes after the beneficiary that it shrank for.
                entry = (*rank, 1 << 30, job.submitted_at, job.id)
            else:
                entry = (*rank, self.band(job), job.submitted_at, job.id)
            lines.setdefault(job.queue, []).append(entry)
        for line in lines.values():
            line.sort(reverse=True)

        def head(queue: str) -> tuple[object, ...]:
            priority, unpromised, *rest = lines[queue][-1]
            share = draft.quotas.share(queue) if unpromised else ()
            return (priority, unpromised, share, *rest, queue)

        heads = sorted(map(head, lines))
        while len(heads) > 1:
            queue = str(heapq.heappop(heads)[-1])
            yield draft.jobs[lines[queue].pop()[-1]]
            if lines[queue]:
                heapq.heappush(heads, head(queue))
        for line in lines.values():
            for entry in reversed(line):
                yield draft.jobs[entry[-1]]
