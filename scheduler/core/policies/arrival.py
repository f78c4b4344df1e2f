"""`fifo` and `firstfit`: priority, then arrival. Neither takes anything from a running job."""

from collections.abc import Hashable

from scheduler.core import wording
from scheduler.core.draft import Draft
from scheduler.core.model import JobView


def firstfit(draft: Draft) -> None:
    admit_in_order(draft, strict=False)


def fifo(draft: Draft) -> None:
    admit_in_order(draft, strict=True)


def in_arrival_order(draft: Draft) -> list[JobView]:
    """Priority, then jobs that room is being freed for, then those restarting, then arrival."""
    promised = draft.promised
    return sorted(
        draft.waiting,
        key=lambda job: (
            -promised.get(job.id, job.priority),
            job.id not in promised,
            job.target is not None,
            job.submitted_at,
        ),
    )


def admit(draft: Draft, job: JobView) -> bool:
    """Start the job at the size it asks for, or the most that fits."""
    role = job.elastic_role
    asked = role.count if role else None
    return draft.place_largest(job, job.target or asked, wait=job.id in draft.promised)


def admit_in_order(draft: Draft, *, strict: bool) -> None:
    refused: dict[Hashable, str] = {}
    line = in_arrival_order(draft)
    draft.line = [job.id for job in line]
    for position, job in enumerate(line):
        if (reason := refused.get(draft.quotas.kind(job))) is not None and job.id not in draft.promised:
            draft.reasons[job.id] = reason
        elif not admit(draft, job):
            draft.reasons[job.id] = refused[draft.quotas.kind(job)] = draft.refuse(job)
            # A job held up by its own limits, or too big for the cluster, holds up nobody else.
            if strict and draft.within_limits(job) and draft.could_ever_run(job):
                behind = f"Behind {wording.job_and_needs(job)}; policy fifo lets no job overtake."
                draft.reasons.update(dict.fromkeys(draft.line[position + 1 :], behind))
                return
