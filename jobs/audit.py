"""Who did what. Every action takes an actor and records an event in its own transaction."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from jobs.models import Event, Job


@dataclass(frozen=True)
class Actor:
    name: str
    user: Any = None

    @classmethod
    def of(cls, user: Any) -> Self:
        return cls(user.get_username(), user)


SCHEDULER = Actor("scheduler")
INSTALLER = Actor("installer")


def record(kind: str, message: str, *, actor: Actor, job: Job | None = None, node: str = "") -> None:
    Event.objects.create(kind=kind, message=message, actor=actor.name, user=actor.user, job=job, node=node)


def record_each(kind: str, message: str, *, actor: Actor, jobs: Iterable[int]) -> None:
    Event.objects.bulk_create(
        Event(kind=kind, message=message, actor=actor.name, user=actor.user, job_id=job) for job in jobs
    )
