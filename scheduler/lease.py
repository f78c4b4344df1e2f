"""Lets one cycle run at a time. It is a lease, so a frozen worker cannot stop scheduling for long.

Overlap after it expires wastes work but breaks nothing, since every plan is rechecked as it is applied.
"""

import secrets
from collections.abc import Callable
from datetime import timedelta

from django.db.models import Q
from django.utils import timezone

from scheduler.models import Control

LEASE = timedelta(seconds=10)


def run_alone(work: Callable[[], None]) -> None:
    """Runs `work`, or has whoever is running it now run it once more."""
    me = secrets.token_hex(16)
    while not _take(me, Q(cycle_leased_until=None) | Q(cycle_leased_until__lt=timezone.now())):
        if Control.objects.filter(cycle_leased_until__gte=timezone.now()).update(cycle_again=True):
            return
    mine = Control.objects.filter(cycle_holder=me)
    try:
        work()
        while not mine.filter(cycle_again=False).update(cycle_leased_until=None) and _take(
            me, Q(cycle_holder=me)
        ):
            work()
    except BaseException:
        mine.update(cycle_leased_until=None)
        raise


def forget_lease() -> None:
    """For a process that knows it is the only one."""
    Control.objects.update(cycle_leased_until=None)


def _take(me: str, condition: Q) -> bool:
    until = timezone.now() + LEASE
    return bool(
        Control.objects.filter(condition).update(cycle_holder=me, cycle_leased_until=until, cycle_again=False)
    )
