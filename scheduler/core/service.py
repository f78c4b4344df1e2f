"""What a job has had so far, and what disturbing it would cost."""

from scheduler.core.model import WHOLE_GPU, JobView, Phase
from scheduler.core.settings import Settings


def run_seconds(job: JobView, now: float) -> float:
    return job.run_seconds + (now - job.placed_at if job.slots else 0.0)


def gpu_seconds(job: JobView, now: float) -> float:
    return job.gpu_seconds + (now - job.placed_at) * job.held_gpu_milli / WHOLE_GPU


def ends_by(job: JobView, now: float) -> float:
    """When its time limit runs out, if it runs from now on."""
    return now + max(job.time_limit - run_seconds(job, now), 0.0)


def restart_cost(job: JobView, settings: Settings) -> float:
    return settings.restart_cost if job.restart_cost is None else job.restart_cost


def shielded_until(job: JobView, now: float, settings: Settings) -> float:
    """The end of its minimum running time; for a job that is not running, were it to start now."""
    if job.phase is not Phase.RUNNING:
        return now + restart_cost(job, settings) + settings.min_run
    if job.first_step_at is None:
        return job.placed_at + restart_cost(job, settings) + settings.min_run
    return max(job.first_step_at, job.placed_at) + settings.min_run


def is_movable(job: JobView) -> bool:
    """Whether it can be trusted to save when stopped."""
    return job.checkpoints and not job.may_lose_work


def is_resizable(job: JobView) -> bool:
    return job.elastic_role is not None and (job.resizes_in_place or is_movable(job))
