from django.db import models

from jobs.models import Attempt


class ClusterSample(models.Model):
    """The cluster at one instant, in GPUs."""

    at = models.DateTimeField(db_index=True)
    used = models.FloatField()
    idle = models.FloatField()
    down = models.FloatField(help_text="On a node that is not ready, or free but closed to new work.")
    waiting = models.PositiveIntegerField(help_text="Jobs.")
    lasting = models.BooleanField(default=False, help_text="One of the few that are kept for months.")

    class Meta:
        ordering = ["at"]
        indexes = [models.Index(fields=["lasting", "at"], name="sample_by_kind")]

    def __str__(self) -> str:
        return f"the cluster at {self.at}"


class StepSample(models.Model):
    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="step_samples")
    at = models.DateTimeField()
    run = models.BigIntegerField(default=1)
    step = models.BigIntegerField()

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"step {self.step} of {self.attempt}"
