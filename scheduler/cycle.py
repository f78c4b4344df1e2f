"""One pass of the scheduler: snapshot, decide, apply."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from jobs.audit import SCHEDULER
from jobs.models import Job
from jobs.states import Conflict, JobState
from scheduler.actions.placing import start_attempt
from scheduler.core import decide
from scheduler.lease import run_alone
from scheduler.snapshot import take_snapshot
from scheduler.wakeups import wake_cycle

logger = logging.getLogger(__name__)


def run_cycle() -> None:
    if Job.objects.filter(state=JobState.QUEUED).exists():
        run_alone(_one_pass)


def _one_pass() -> None:
    snapshot, jobs = take_snapshot(timezone.now())
    plan = decide(snapshot, settings.MUSTER_POLICY)
    for start in plan.starts:
        with _proposal(start.job):
            start_attempt(start, actor=SCHEDULER)
    _record_reasons(plan.reasons, jobs)


@contextmanager
def _proposal(job_id: int) -> Iterator[None]:
    try:
        yield
    except Conflict as conflict:
        logger.info("Planning job %s again: %s", job_id, conflict)
        wake_cycle()
    except Exception:  # one bad job never stops the others
        logger.exception("Could not carry out the plan for job %s", job_id)


def _record_reasons(reasons: Mapping[int, str], jobs: Mapping[int, Job]) -> None:
    if changed := sorted(item for item in reasons.items() if jobs[item[0]].reason != item[1]):
        with transaction.atomic():
            for job_id, reason in changed:
                Job.objects.filter(pk=job_id, state=JobState.QUEUED).update(reason=reason)
