from django.db import models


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
