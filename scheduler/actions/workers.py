"""Workers that come and go while their gang runs on. Callers hold the job's lock."""

from collections.abc import Sequence
from datetime import timedelta

from django.utils import timezone

from jobs.audit import Actor, record
from jobs.models import Attempt, Job, Replica
from jobs.states import AttemptState
from muster.units import listed
from scheduler.actions.placing import bank_service, stop_replicas
from scheduler.models import Preemption, PreemptionCause
from scheduler.wakeups import wake_agents, wake_cycle

# Workers that keep failing are a fault in the job, after this many for each that it may have.
DROPOUTS_PER_WORKER = 3


def is_expendable(job: Job, replica: Replica) -> bool:
    return job.resizes_in_place and replica.role == job.spec.elastic_role and replica.index > 0


def dismiss_workers(
    job: Job,
    attempt: Attempt,
    replicas: Sequence[Replica],
    cause: PreemptionCause,
    reason: str,
    *,
    actor: Actor,
    beneficiary: int | None = None,
) -> None:
    if not replicas:
        return
    now = timezone.now()
    Preemption.objects.create(
        attempt=attempt,
        cause=cause,
        reason=reason,
        actor=actor.name,
        in_place=True,
        beneficiary_id=beneficiary,
        noticed_at=now,
        deadline=now + timedelta(seconds=job.spec.termination.grace),
    )
    retire(job, attempt, replicas, reason, actor=actor)
    _note_departures(attempt, list(attempt.replicas.all()))


def retire(job: Job, attempt: Attempt, replicas: Sequence[Replica], reason: str, *, actor: Actor) -> None:
    now = timezone.now()
    bank_service(job, attempt, now)
    Replica.objects.filter(pk__in=[replica.pk for replica in replicas]).update(retired=True)
    for replica in replicas:
        replica.retired = True
    stop_replicas(replicas, now)
    record(
        "replica.retired", f"{listed(replicas)} left the gang, which runs on. {reason}", actor=actor, job=job
    )
    wake_agents(attempt)
    wake_cycle()


def review_workers(job: Job, attempt: Attempt, replicas: Sequence[Replica], *, actor: Actor) -> None:
    """Lets the gang outlive the workers that have failed or been lost, within a bound."""
    _note_departures(attempt, replicas)
    failed = [
        replica
        for replica in replicas
        if is_expendable(job, replica) and not (replica.is_live or replica.retired) and replica.exit_code != 0
    ]
    if not failed or attempt.state != AttemptState.RUNNING:
        return
    if attempt.dropouts + len(failed) <= DROPOUTS_PER_WORKER * job.spec.roles[failed[0].role].replicas.max:
        attempt.dropouts += len(failed)
        attempt.save(update_fields=["dropouts"])
        retire(job, attempt, failed, "Its workers may come and go.", actor=actor)


def _note_departures(attempt: Attempt, replicas: Sequence[Replica]) -> None:
    if not any(replica.retired and replica.is_live for replica in replicas):
        attempt.preemptions.filter(in_place=True, exited_at=None).update(exited_at=timezone.now())
