"""Keeping a job to the sizes that its runtime says will work. Callers hold the job's lock."""

from jobs.audit import SCHEDULER, record
from jobs.models import Attempt, Job, SizeLimit
from jobs.states import Goal
from jobs.writes import change
from muster.protocol import Progress
from muster.units import counted
from scheduler.core.model import nearest
from scheduler.sizes import revised_limit
from scheduler.wakeups import wake_cycle


def note_sizes(job: Job, attempt: Attempt, progress: Progress) -> None:
    held = job.size_limit
    if job.resizes_in_place or not attempt.cluster_spec or (progress.world_sizes is None and not held):
        return
    limit = revised_limit(held, job.spec, _gang(attempt), progress)
    refuses = bool(limit and progress.restart_reason and limit.refused == _gang(attempt)[limit.role])
    if limit == held and not refuses:
        return
    if limit != held:
        change(job, size_limit_json=limit and limit._asdict())
        message = limit.explanation if limit else "Any size in its range will do now."
        record("job.sizes", message, actor=SCHEDULER, job=job)
    if limit and limit.sizes:
        _choose_again(job, attempt, limit, refuses=refuses)
    wake_cycle()


def _choose_again(job: Job, attempt: Attempt, limit: SizeLimit, *, refuses: bool) -> None:
    """Mends the choices of size that the limit rules out: its pin, and the size of its next start."""
    old_size = nearest(limit.sizes, _gang(_last_to_train(job) or attempt)[limit.role])
    role = job.roles.get(name=limit.role)
    if role.pinned and role.count not in limit.sizes:
        message = f"Pinned at {counted(old_size, role.name)} instead of {role.count}."
        record("job.scaled", message, actor=SCHEDULER, job=job)
        change(role, count=old_size)
    if job.goal == Goal.RUN and (refuses or job.target not in (None, *limit.sizes)):
        wanted = old_size if refuses else nearest(limit.sizes, job.target or old_size)
        change(job, target=role.count if role.pinned else wanted)


def _last_to_train(job: Job) -> Attempt | None:
    return job.attempts.exclude(first_step_at=None).last()


def _gang(attempt: Attempt) -> dict[str, int]:
    return {role: len(endpoints) for role, endpoints in (attempt.cluster_spec or {}).items()}
