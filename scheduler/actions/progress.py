"""What the scheduler learns from the steps and saves that a job reports. Callers hold the job's lock."""

from collections.abc import Sequence
from datetime import timedelta

from django.utils import timezone

from jobs.models import Attempt, Job, Replica
from jobs.states import LIVE_REPLICA_STATES
from jobs.writes import save
from muster.protocol import Progress
from scheduler.models import StepSample
from scheduler.wakeups import wake_cycle

# The first few steps are slow with compiling and warming caches.
STEPS_TO_MEASURE = 10
SAMPLES_PER_AGE = 100
SAMPLE_GAPS = timedelta(seconds=1), timedelta(minutes=15)


def note_progress(job: Job, attempt: Attempt, replicas: Sequence[Replica]) -> None:
    reports = [
        (replica, progress) for replica in replicas if not replica.retired and (progress := replica.progress)
    ]
    if not reports:
        return
    for replica, progress in reports:
        _note_step(job, attempt, replica, progress)
        _note_save(job, attempt, progress)
    _sample(job, attempt)
    steps = ("step", "step_seconds", "resumed_step", "checkpoint_step")
    save(attempt, *steps, "first_step_at", "sampled_at", "winding_down", "dropouts")
    save(job, "checkpoint_step", "save_seconds", "missed_save", "restart_cost", "speeds")


def _note_step(job: Job, attempt: Attempt, replica: Replica, progress: Progress) -> None:
    attempt.step = max(attempt.step or 0, progress.step)
    attempt.resumed_step = max(attempt.resumed_step or 0, progress.resumed_step)
    attempt.step_seconds = progress.step_seconds or attempt.step_seconds
    attempt.winding_down |= progress.finished
    if attempt.first_step_at is None and progress.step > progress.resumed_step and replica.active_at:
        began = replica.active_at - timedelta(seconds=progress.training_seconds + progress.saving_seconds)
        attempt.first_step_at = max(began, attempt.created_at)
        job.restart_cost = (attempt.first_step_at - attempt.created_at).total_seconds() + job.save_seconds
        wake_cycle()  # its minimum running time now has an end


def _note_save(job: Job, attempt: Attempt, progress: Progress) -> None:
    if progress.saved_step is not None:
        if progress.saved_step > (attempt.checkpoint_step or 0):
            attempt.dropouts = 0
        job.checkpoint_step = attempt.checkpoint_step = max(attempt.checkpoint_step or 0, progress.saved_step)
        job.missed_save = False
    # Agreeing on a step takes up to two of them, and then comes the save.
    job.save_seconds = max(job.save_seconds, (progress.save_seconds or 0) + 2 * (progress.step_seconds or 0))


def _sample(job: Job, attempt: Attempt) -> None:
    """Less often as the attempt ages, so that a month of it is a few thousand rows."""
    now = timezone.now()
    gap = min(max((now - attempt.created_at) / SAMPLES_PER_AGE, SAMPLE_GAPS[0]), SAMPLE_GAPS[1])
    if attempt.first_step_at is None or (attempt.sampled_at and now - attempt.sampled_at < gap):
        return
    attempt.sampled_at = now
    StepSample.objects.create(attempt=attempt, at=now, step=attempt.step or 0)
    role, steps = job.spec.elastic_role, (attempt.step or 0) - (attempt.resumed_step or 0)
    if role and not job.spec.speed and attempt.step_seconds and steps >= STEPS_TO_MEASURE:
        size = attempt.replicas.filter(role=role, retired=False, state__in=LIVE_REPLICA_STATES).count()
        batches = size if job.resizes_in_place or not job.spec.fixed_batch else 1
        if size:
            job.speeds[str(size)] = batches / attempt.step_seconds
