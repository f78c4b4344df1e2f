"""The reservation barrier: no replica starts until every one has registered its address."""

from datetime import timedelta

from django.utils import timezone

from jobs.audit import SCHEDULER, record
from jobs.gang import ClusterSpec, endpoint
from jobs.launch import launch
from jobs.models import Attempt, Job, Replica, Setback
from jobs.spec.errors import SpecError
from jobs.states import AttemptState, JobState, Outcome, ReplicaState, move, move_all
from muster.units import about_duration, counted, listed
from scheduler.actions.locking import live_attempt, locked_job
from scheduler.actions.stopping import stop_attempt
from scheduler.verdict import Verdict
from scheduler.wakeups import wake_agents


def check_barrier(attempt_id: int, *, enforce_deadline: bool = False) -> None:
    attempt = Attempt.objects.filter(pk=attempt_id, state=AttemptState.STARTING).first()
    if attempt is None:
        return
    overdue = enforce_deadline and attempt.deadline is not None and attempt.deadline <= timezone.now()
    if not overdue and attempt.replicas.filter(state=ReplicaState.PENDING).exists():
        return
    with locked_job(attempt.job_id) as job:
        attempt = live_attempt(job)
        if attempt is None or attempt.pk != attempt_id or attempt.state != AttemptState.STARTING:
            return
        replicas = list(attempt.replicas.all())
        if missing := [replica for replica in replicas if replica.state == ReplicaState.PENDING]:
            who = listed([replica.whereabouts for replica in missing])
            _fail(
                job,
                attempt,
                f"{who} did not register within {about_duration(job.spec.start_timeout)}.",
                missing[0],
            )
        else:
            _release(job, attempt, replicas)


def _release(job: Job, attempt: Attempt, replicas: list[Replica]) -> None:
    cluster: ClusterSpec = {}
    for replica in replicas:
        cluster.setdefault(replica.role, []).append(replica.endpoint or "")
    attempt.cluster_spec = cluster
    attempt.agreement = endpoint(replicas[0].address, replicas[0].side_port or 0)
    if problem := _why_unlaunchable(attempt, replicas):
        _fail(job, attempt, problem)
        return

    now, limit = timezone.now(), job.spec.time_limit
    move(
        attempt,
        AttemptState.RUNNING,
        cluster_spec=cluster,
        agreement=attempt.agreement,
        released_at=now,
        deadline=now + timedelta(seconds=limit - job.run_seconds) if limit else None,
    )
    move_all(replicas, ReplicaState.RUNNING)
    node = replicas[0].placement.node
    size = f"{counted(len(replicas), 'replica')} on {counted(len({r.node_name for r in replicas}), 'node')}"
    move(
        job,
        JobState.RUNNING,
        reason=f"Running {size}.",
        started_at=job.started_at or now,
        pool=node.pool,
        store=node.store if job.checkpoints else "",
    )
    record("attempt.released", f"Attempt {attempt.number}: released {size}.", actor=SCHEDULER, job=job)
    wake_agents(attempt)


def _why_unlaunchable(attempt: Attempt, replicas: list[Replica]) -> str | None:
    """Found here, so that one job's bad `env` can never fail an agent's poll."""
    gang = attempt.gang
    assert gang is not None
    try:
        for replica in replicas:
            launch(gang, replica.member)
    except SpecError as error:
        return f"{error}."
    return None


def _fail(job: Job, attempt: Attempt, reason: str, culprit: Replica | None = None) -> None:
    stop_attempt(job, attempt, Verdict(Outcome.START_FAILED, reason, Setback.START, culprit), actor=SCHEDULER)
