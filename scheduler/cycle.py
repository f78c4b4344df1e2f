"""One pass of the scheduler: snapshot, decide, apply."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime

from django.conf import settings
from django.db import transaction
from django.db.models import F, Min, Q
from django.utils import timezone

from jobs.audit import SCHEDULER
from jobs.models import Job
from jobs.states import Conflict, JobState
from scheduler.actions.placing import start_attempt
from scheduler.actions.resizing import evict, resize
from scheduler.core.decision import deliberate
from scheduler.gates import open_gates
from scheduler.lease import run_alone
from scheduler.models import Control
from scheduler.snapshot import take_snapshot

# Changes wake the cycle themselves. This bounds the delay when a wake-up is lost.
LONGEST_REST_SECONDS = 5.0
logger = logging.getLogger(__name__)


def run_cycle() -> None:
    open_gates()
    elastic = Q(state__in=[JobState.STARTING, JobState.RUNNING], roles__min__lt=F("roles__max"))
    if (
        Job.objects.filter(state=JobState.QUEUED, gated=False).exists()
        or Job.objects.filter(elastic).exists()
    ):
        run_alone(_one_pass)


def _one_pass() -> None:
    now = timezone.now()
    snapshot, jobs = take_snapshot(now)
    draft = deliberate(snapshot, settings.MUSTER_POLICY, settings.MUSTER_SCHEDULING)
    plan = draft.plan()
    for start in plan.starts:
        with _proposal(start.job):
            start_attempt(start, actor=SCHEDULER)
    for stop in plan.stops:
        with _proposal(stop.job):
            evict(stop, actor=SCHEDULER)
    for order in plan.resizes:
        with _proposal(order.job):
            resize(order, actor=SCHEDULER)
    revisit_at = snapshot.now if plan.acts else min(plan.revisit_at, snapshot.now + LONGEST_REST_SECONDS)
    backing_off = Job.objects.filter(state=JobState.QUEUED, not_before__gt=now).aggregate(
        until=Min("not_before")
    )
    with transaction.atomic():
        _record_reasons(plan.reasons, jobs)
        due = datetime.fromtimestamp(revisit_at, UTC)
        line = [job for job in draft.line if job in plan.reasons]
        Control.objects.update(cycle_due_at=min(due, backing_off["until"] or due), line=line)


@contextmanager
def _proposal(job_id: int) -> Iterator[None]:
    try:
        yield
    except Conflict as conflict:  # whatever changed has woken the next cycle
        logger.info("The plan for job %s is stale: %s", job_id, conflict)
    except Exception:  # one bad job never stops the others
        logger.exception("Could not carry out the plan for job %s", job_id)


def _record_reasons(reasons: Mapping[int, str], jobs: Mapping[int, Job]) -> None:
    for job_id, reason in sorted(reasons.items()):
        if jobs[job_id].reason != reason:
            Job.objects.filter(pk=job_id, state=JobState.QUEUED).update(reason=reason)
