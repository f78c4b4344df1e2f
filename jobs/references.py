"""Finding the job that someone means by an id or a name."""

from typing import Any

from jobs.models import Job
from jobs.states import LIVE_JOB_STATES
from muster.units import listed


class NoSuchJob(Exception):
    """Its message is a clause for the user."""


def is_id(reference: str) -> bool:
    return reference.isascii() and reference.isdecimal() and len(reference) <= 18


def find_job(user: Any, reference: str) -> Job:
    """A name means the user's own live job of that name, else their latest. It never means someone else's."""
    jobs = Job.objects.visible_to(user).kept()
    if is_id(reference):
        if job := jobs.filter(pk=int(reference)).first():
            return job
        raise NoSuchJob(f"there is no job {reference}")
    named = jobs.filter(owner=user, name=reference).order_by("-pk")
    live = list(named.filter(state__in=LIVE_JOB_STATES).values_list("pk", flat=True))
    if len(live) > 1:
        raise NoSuchJob(f"jobs {listed(live)} are all named {reference!r}; give an id")
    if job := (named.filter(pk__in=live) if live else named).first():
        return job
    raise NoSuchJob(f"you have no job named {reference[:200]!r}")
