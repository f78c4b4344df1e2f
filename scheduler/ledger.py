"""Goodput: what became of every allocated GPU-second. The parts add up to the whole by construction."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from django.db.models import QuerySet, Sum
from django.utils import timezone

from jobs.models import Attempt, Job, Replica
from jobs.states import Outcome
from muster.protocol import Progress
from scheduler.core import WHOLE_GPU
from scheduler.models import Placement, Usage

PARTS = ("startup", "training", "saving", "redone", "hung", "unknown")
GROUPINGS = {"job": "job_id", "user": "user__username", "queue": "queue__name", "node": "node"}
# After these, unsaved steps are not run again.
_NOTHING_REDONE = (None, Outcome.SUCCEEDED, Outcome.CANCELLED)


def write(job: Job, attempt: Attempt, replicas: Sequence[Replica]) -> None:
    Usage.objects.bulk_create(_entries(job, attempt, replicas, attempt.ended_at or timezone.now()))


def totals(jobs: QuerySet[Job], by: str, since: datetime | None = None) -> dict[Any, dict[str, float]]:
    """GPU-seconds by part, for live attempts and for those that ended after `since`."""
    result: defaultdict[Any, dict[str, float]] = defaultdict(lambda: dict.fromkeys(PARTS, 0.0))
    ended = Usage.objects.filter(job__in=jobs, **({"ended_at__gte": since} if since else {}))
    for group, *sums in ended.values_list(GROUPINGS[by]).annotate(*(Sum(part) for part in PARTS)):
        result[group] = dict(zip(PARTS, sums, strict=True))
    now = timezone.now()
    live = Attempt.objects.filter(job__in=jobs, ended_at=None).select_related("job__owner", "job__queue")
    for attempt in live.prefetch_related("replicas"):
        job = attempt.job
        names = {"job": job.pk, "user": job.owner.get_username(), "queue": job.queue.name}
        for entry in _entries(job, attempt, list(attempt.replicas.all()), now):
            for part in PARTS:
                result[names.get(by, entry.node)][part] += getattr(entry, part)
    return {group: _with_summary(parts) for group, parts in sorted(result.items())}


def overall(groups: Collection[Mapping[str, float]]) -> dict[str, Any]:
    """The sum of what `totals` gives for each group."""
    return _with_summary({part: sum(group[part] for group in groups) for part in PARTS})


def furthest_progress(replicas: Iterable[Replica]) -> Progress | None:
    """The gang steps together, so its freshest report speaks for all of it."""
    reports = [progress for replica in replicas if (progress := replica.progress)]
    return max(reports, key=lambda report: (report.saved_step or 0, report.step), default=None)


def _with_summary(parts: dict[str, float]) -> dict[str, Any]:
    allocated = sum(parts.values())
    known = allocated - parts["unknown"]
    measured = parts["training"] + parts["redone"] > 0
    return {**parts, "allocated": allocated, "goodput": parts["training"] / known if measured else None}


def _entries(job: Job, attempt: Attempt, replicas: Sequence[Replica], now: datetime) -> list[Usage]:
    progress = furthest_progress(replicas)
    active_at = max((replica.active_at for replica in replicas if replica.active_at), default=None)
    gpus = dict(Placement.objects.filter(replica__attempt=attempt).values_list("replica", "gpu_milli"))
    by_node: dict[str, Usage] = {}
    for replica in replicas:
        if not gpus[replica.pk]:
            continue
        if (entry := by_node.get(replica.node_name)) is None:
            entry = by_node[replica.node_name] = Usage(
                attempt=attempt, job=job, user_id=job.owner_id, queue_id=job.queue_id, node=replica.node_name
            )
            entry.ended_at = now
        for part, seconds in _split(attempt, replica, progress, active_at, now).items():
            setattr(entry, part, getattr(entry, part) + seconds * gpus[replica.pk] / WHOLE_GPU)
    return list(by_node.values())


def _split(
    attempt: Attempt, replica: Replica, progress: Progress | None, active_at: datetime | None, now: datetime
) -> dict[str, float]:
    """Each part claims its seconds in turn. Start-up, which includes shutting down, is what is left."""
    end = replica.ended_at or now
    claims: dict[str, float] = {}
    if progress:
        kept = progress.saved_training_seconds
        claims["training"] = progress.training_seconds if attempt.outcome in _NOTHING_REDONE else kept
        claims["redone"] = progress.training_seconds - claims["training"]
        claims["saving"] = progress.saving_seconds
    if active_at and attempt.outcome in (Outcome.HUNG, Outcome.NODE_LOST):
        claims["hung"] = (end - active_at).total_seconds()
    if not progress and replica.started_at:
        claims["unknown"] = (end - replica.started_at).total_seconds() - max(claims.get("hung", 0), 0)
    left = replica.seconds_held(now)
    for part, seconds in claims.items():
        claims[part] = min(max(seconds, 0), left)
        left -= claims[part]
    return claims | {"startup": left}
