import logging
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import transaction
from django.db.models import QuerySet

from jobs.models import Attempt, Job, Replica
from jobs.prepared import first, prepared

logger = logging.getLogger(__name__)


@contextmanager
def locked_job(job_id: int) -> Iterator[Job]:
    """A transaction in which the job, its attempts and its replicas are ours alone."""
    with transaction.atomic():
        if (job := first(_lock(job_id))) is None:
            raise Job.DoesNotExist(job_id)
        yield job


def live_attempt(job: Job) -> Attempt | None:
    if attempt := first(_live_attempt(job.pk)):
        attempt.job = job
    return attempt


def replicas_of(attempt: Attempt, keys: list[str] | None = None) -> list[Replica]:
    """All of them, or those with these keys."""
    found = _replicas(attempt.pk) if keys is None else _replicas_by_key(keys)
    replicas = [replica for replica in found if replica.attempt_id == attempt.pk]
    for replica in replicas:
        replica.attempt = attempt
    return replicas


@contextmanager
def alone(what: str) -> Iterator[None]:
    """One row that raises must not jam the rest."""
    try:
        yield
    except Exception:
        logger.exception("Could not see to %s", what)


@prepared
def _lock(job_id: int) -> QuerySet[Job]:
    return Job.objects.select_for_update(no_key=True, of=["self"]).select_related("queue").filter(pk=job_id)


@prepared
def _live_attempt(job_id: int) -> QuerySet[Attempt]:
    return Attempt.objects.filter(job=job_id, ended_at=None)


@prepared
def _replicas(attempt_id: int) -> QuerySet[Replica]:
    return Replica.objects.filter(attempt=attempt_id)


@prepared
def _replicas_by_key(keys: list[str]) -> QuerySet[Replica]:
    # Told the attempt too, a planner may walk the whole gang for each of its agents.
    return Replica.objects.filter(key__in=keys)
