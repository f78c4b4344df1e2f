"""Carrying out the scheduler's decisions about running jobs."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db.models import Max
from django.utils import timezone

from jobs.audit import Actor, record
from jobs.models import Attempt, Job
from jobs.states import LIVE_REPLICA_STATES, AttemptState, Conflict, Goal, Outcome
from muster.units import counted
from scheduler.actions.locking import live_attempt, locked_job
from scheduler.actions.placing import bank_service, place
from scheduler.actions.stopping import interrupt
from scheduler.actions.workers import dismiss_workers
from scheduler.core import Resize, Stop, StopCause
from scheduler.models import PreemptionCause

_WHY = {
    StopCause.PRIORITY: "which has a higher priority",
    StopCause.RECLAIM: "whose queue is taking back its quota",
    StopCause.FAIRNESS: "to share the GPUs fairly",
}


def evict(stop: Stop, *, actor: Actor) -> None:
    with _giving_way(stop.job, stop.beneficiary) as (job, attempt):
        _require_safe(job, attempt, stop.cause)
        reason = f"Preempted for job {stop.beneficiary}, {_WHY[stop.cause]}."
        interrupt(
            job, attempt, PreemptionCause(stop.cause.value), reason, actor=actor, beneficiary=stop.beneficiary
        )


def resize(order: Resize, *, actor: Actor) -> None:
    with _giving_way(order.job, order.beneficiary) as (job, attempt):
        role = job.roles.get(name=order.role)
        if attempt.winding_down or (
            role.pinned and role.count != order.replicas and not job.resizes_in_place
        ):
            raise Conflict(f"{job} is no longer free to change size")
        if not job.works_with(order.replicas, order.role):
            raise Conflict(f"{job} no longer allows {counted(order.replicas, order.role)}")
        if not job.resizes_in_place:
            _require_safe(job, attempt, order.cause)
        gang = attempt.replicas.filter(role=order.role, retired=False, state__in=LIVE_REPLICA_STATES)
        size = gang.count()
        change = "Growing" if order.replicas > size else "Shrinking"
        reason = f"{change} from {size} to {counted(order.replicas, order.role)}"
        if order.replicas == size:
            reason = "Moving to better nodes"
        if order.beneficiary:
            reason += f" for job {order.beneficiary}" + (f", {_WHY[order.cause]}" if order.cause else "")
        unforced = PreemptionCause.SCALE if role.pinned else PreemptionCause.RESIZE
        cause = PreemptionCause(order.cause.value) if order.cause else unforced

        if not attempt.released_at or not (order.added or order.removed):
            restart_at(
                job, attempt, order.replicas, cause, f"{reason}.", actor=actor, beneficiary=order.beneficiary
            )
        elif order.removed:
            going = list(gang.filter(index__in=[slot.index for slot in order.removed]))
            dismiss_workers(
                job, attempt, going, cause, f"{reason}.", actor=actor, beneficiary=order.beneficiary
            )
        else:
            bank_service(job, attempt, timezone.now())
            first_rank = attempt.replicas.aggregate(rank=Max("rank"))["rank"] + 1
            place(attempt, order.added, ranks=range(first_rank, first_rank + len(order.added)))
            record("attempt.grown", f"{reason}, in place.", actor=actor, job=job)


def restart_at(
    job: Job,
    attempt: Attempt,
    size: int,
    cause: PreemptionCause,
    reason: str,
    *,
    actor: Actor,
    beneficiary: int | None = None,
) -> None:
    """The job saves and stops, and its room is held for it to start again at `size`."""
    if attempt.state != AttemptState.STOPPING:
        job.target = size
        job.save(update_fields=["target"])
        interrupt(job, attempt, cause, reason, actor=actor, outcome=Outcome.RESIZED, beneficiary=beneficiary)


def _require_safe(job: Job, attempt: Attempt, cause: StopCause | None) -> None:
    """A stop by choice is called off if, since the snapshot, it has come to cost the job work."""
    if cause in (None, StopCause.FAIRNESS) and (attempt.winding_down or not job.is_known_to_save):
        raise Conflict(f"{job} can no longer be trusted to save")


@contextmanager
def _giving_way(job_id: int, beneficiary: int | None) -> Iterator[tuple[Job, Attempt]]:
    with locked_job(job_id) as job:
        attempt = live_attempt(job)
        if attempt is None or attempt.state == AttemptState.STOPPING:
            raise Conflict(f"{job} is no longer running")
        if beneficiary is not None:
            if not Job.objects.filter(pk=beneficiary, goal=Goal.RUN, ended_at=None).exists():
                raise Conflict(f"job {beneficiary} no longer needs the room")
            job.beneficiary_id, job.yielded_at = beneficiary, timezone.now()
            job.save(update_fields=["beneficiary", "yielded_at"])
        yield job, attempt
