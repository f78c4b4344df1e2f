"""Setting aside a node that breaks other people's jobs, without ever blaming it for one buggy job."""

import re
from collections.abc import Sequence
from datetime import timedelta

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from jobs.audit import SCHEDULER, Actor, record
from jobs.models import Attempt, Job, Replica, Setback
from jobs.prepared import prepared
from jobs.states import Outcome
from scheduler.models import Blame, Evidence, Node
from scheduler.wakeups import wake_cycle

WITNESSES = 3
MEMORY = timedelta(days=1)
_SYMPTOMS = re.compile(
    r"uncorrectable (ECC|NVLink)|fallen off the bus|GPU is lost|\bXid\b|Input/output error|Stale file handle"
)


def weigh_attempt(job: Job, attempt: Attempt, replicas: Sequence[Replica]) -> None:
    """Takes what an ended attempt shows about its nodes."""
    suspects: set[int] = set()
    if (attempt.outcome == Outcome.SUCCEEDED or attempt.progressed) and _any_blame():
        here = Blame.objects.filter(node__name__in={replica.node_name for replica in replicas})
        here.exclude(evidence=Evidence.SYMPTOM).delete()
        elsewhere = job.blames.filter(evidence=Evidence.SUSPECTED)
        if suspects := set(elsewhere.values_list("node", flat=True)):
            elsewhere.update(evidence=Evidence.COMPARED)
    culprit = attempt.first_failure
    if culprit and attempt.setback in (Setback.FAILURE, Setback.START):
        suspects.add(_blame(job, attempt, culprit))
    for node in Node.objects.filter(pk__in=suspects, quarantine_evidence="").order_by("pk"):
        _quarantine_if_proven(node)


def lift_quarantine(node: Node, *, actor: Actor) -> None:
    with transaction.atomic():
        if Node.objects.filter(pk=node.pk).exclude(quarantine_evidence="").update(quarantine_evidence=""):
            node.blames.all().delete()
            record("node.quarantine_lifted", f"Lifted the quarantine of {node}.", actor=actor, node=node.name)
            wake_cycle()


def _blame(job: Job, attempt: Attempt, culprit: Replica) -> int:
    refusal = culprit.refusal
    symptom = refusal.code is None if refusal else _SYMPTOMS.search(culprit.last_lines)
    blame, _ = Blame.objects.update_or_create(
        node_id=culprit.placement.node_id,
        job=job,
        defaults={
            "reason": attempt.reason,
            "evidence": Evidence.SYMPTOM if symptom else Evidence.SUSPECTED,
            "at": timezone.now(),
        },
    )
    return blame.node_id


def _quarantine_if_proven(node: Node) -> None:
    recent = node.blames.filter(at__gte=timezone.now() - MEMORY).select_related("job").order_by("job")
    # A job that fails on other nodes too says nothing about this one.
    blames = list(recent.exclude(job__in=Blame.objects.exclude(node=node).values("job")))
    convincing = [blame for blame in blames if blame.evidence != Evidence.SUSPECTED]
    if len(convincing) < WITNESSES and len({blame.job.owner_id for blame in blames}) < WITNESSES:
        return
    pool = Node.objects.known().filter(pool=node.pool)
    if 2 * (pool.exclude(quarantine_evidence="").count() + 1) > pool.count():
        return  # a fault that most nodes share is not cured by closing them all
    evidence = "\n".join(f"Job {blame.job_id}: {blame.reason}" for blame in blames[-10:])
    if Node.objects.filter(pk=node.pk, quarantine_evidence="").update(quarantine_evidence=evidence):
        message = f"Quarantined {node}, where {len(blames)} jobs failed first.\n{evidence}"
        record("node.quarantined", message, actor=SCHEDULER, node=node.name)


@prepared
def _any_blame() -> QuerySet[Blame, int]:
    return Blame.objects.values_list("pk", flat=True)[:1]
