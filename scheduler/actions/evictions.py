"""Stops that a replica's platform has begun by itself. Callers hold the job's lock."""

from collections.abc import Mapping

from jobs.audit import Actor
from jobs.models import Attempt, Job, Replica
from jobs.states import AttemptState
from scheduler.actions.stopping import interrupt
from scheduler.actions.workers import dismiss_workers, is_expendable
from scheduler.models import PreemptionCause


def follow_evictions(job: Job, attempt: Attempt, causes: Mapping[Replica, str], *, actor: Actor) -> None:
    """The rest of the gang gets its notice too, so that all save together and none is blamed."""
    evicted = [replica for replica in causes if not replica.retired]
    if not evicted or attempt.state == AttemptState.STOPPING:
        return
    reason = f"{evicted[0].whereabouts} {causes[evicted[0]].rstrip('.')}."
    if attempt.released_at and all(is_expendable(job, replica) for replica in evicted):
        dismiss_workers(job, attempt, evicted, PreemptionCause.EVICTION, reason, actor=actor)
    else:
        interrupt(job, attempt, PreemptionCause.EVICTION, reason, actor=actor)
