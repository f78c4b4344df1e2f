from datetime import timedelta

from django.db import models
from django.utils import timezone

from muster.units import about_duration

STALE_AFTER = timedelta(seconds=30)


class Control(models.Model):
    """The one row through which the control plane's processes coordinate."""

    cycle_holder = models.CharField(max_length=32, blank=True)
    cycle_leased_until = models.DateTimeField(null=True)
    cycle_again = models.BooleanField(default=False)
    cycle_due_at = models.DateTimeField(null=True, help_text="When time alone may next change the plan.")
    line = models.JSONField(
        default=list, help_text="The jobs that the last cycle left waiting, in its order."
    )
    ticked_at = models.DateTimeField(null=True, help_text="Moved on every few seconds while Celery works.")
    # The latest unbroken span in which agents could have been heard.
    listening_since = models.DateTimeField(null=True)
    listening_until = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return "control"

    @property
    def stall(self) -> str:
        """A sentence if the tick has stopped, else empty."""
        if self.ticked_at is None:
            return "The scheduler has not run yet."
        silence = timezone.now() - self.ticked_at
        return (
            f"The scheduler last ran {about_duration(silence.total_seconds())} ago."
            if silence > STALE_AFTER
            else ""
        )
