"""When agents could have been heard. Their silence counts only then, so an outage of ours loses no node."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models import Case, F, Value, When
from django.utils import timezone

from scheduler.models import Control

PULSE_SECONDS = 2.0
_LONGEST_GAP = timedelta(seconds=5 * PULSE_SECONDS)


@dataclass(frozen=True)
class Listening:
    since: datetime
    until: datetime

    def silent_before(self, seconds: float) -> datetime | None:
        """Whoever was last heard before this instant has been silent for `seconds` of listening."""
        instant = self.until - timedelta(seconds=seconds)
        return instant if instant >= self.since else None


def pulse() -> None:
    """Every web process calls this while it serves agents."""
    now = timezone.now()
    unbroken = When(listening_until__gte=now - _LONGEST_GAP, then=F("listening_since"))
    Control.objects.update(listening_since=Case(unbroken, default=Value(now)), listening_until=now)


def listening() -> Listening | None:
    since, until = Control.objects.values_list("listening_since", "listening_until").get()
    return Listening(since, until) if since and until else None
