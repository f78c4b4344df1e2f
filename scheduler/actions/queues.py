from collections.abc import Mapping
from typing import Any

from django.db import transaction

from jobs.audit import Actor, record
from jobs.models import Queue
from scheduler.wakeups import wake_cycle


def save_queue(queue: Queue, changes: Mapping[str, Any], *, actor: Actor) -> Queue:
    """Creates or changes a queue. Raises Django's ValidationError."""
    fields, kind = dict(changes), "changed" if queue.pk else "created"
    members = fields.pop("members", None)
    for name, value in fields.items():
        setattr(queue, name, value)
    with transaction.atomic():
        queue.full_clean()
        queue.save()
        if members is not None:
            queue.members.set(members)
            fields["members"] = " ".join(map(str, members)) or "nobody"
        details = ", ".join(f"{name} = {value}" for name, value in fields.items())
        record(f"queue.{kind}", f"Queue {queue} {kind}: {details}.", actor=actor)
        wake_cycle()
    return queue
