"""Who did what. Every action takes an actor and records an event in its own transaction."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from django.db import transaction

from jobs.models import Event, Job
from jobs.writes import insert, insert_copies


@dataclass(frozen=True)
class Actor:
    name: str
    user: Any = None

    @classmethod
    def of(cls, user: Any) -> Self:
        return cls(user.get_username(), user)


SCHEDULER = Actor("scheduler")
INSTALLER = Actor("installer")
logger = logging.getLogger("muster.audit")


def record(kind: str, message: str, *, actor: Actor, job: Job | None = None, node: str = "") -> None:
    insert(Event(kind=kind, message=message, actor=actor.name, user=actor.user, job=job, node=node))
    fields = {"kind": kind, "actor": actor.name, "job": job and job.pk, "node": node or None}
    if logger.isEnabledFor(logging.INFO):
        transaction.on_commit(lambda: logger.info("%s", message, extra={"fields": fields}))


def record_each(kind: str, message: str, *, actor: Actor, jobs: Iterable[int]) -> None:
    event = Event(kind=kind, message=message, actor=actor.name, user=actor.user)
    insert_copies(event, ["job_id"], ([job] for job in jobs))
