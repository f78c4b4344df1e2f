import logging
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import transaction

from jobs.models import Attempt, Job

logger = logging.getLogger(__name__)


@contextmanager
def locked_job(job_id: int) -> Iterator[Job]:
    """A transaction in which the job, its attempts and its replicas are ours alone."""
    with transaction.atomic():
        yield Job.objects.select_for_update(no_key=True).get(pk=job_id)


def live_attempt(job: Job) -> Attempt | None:
    return job.attempts.filter(ended_at=None).first()


@contextmanager
def alone(what: str) -> Iterator[None]:
    """One row that raises must not jam the rest."""
    try:
        yield
    except Exception:
        logger.exception("Could not see to %s", what)
