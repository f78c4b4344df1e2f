from django.conf import settings
from django.db import models
from django.utils import timezone

from jobs.models.job import Job


class Event(models.Model):
    """One line of the audit log."""

    at = models.DateTimeField(default=timezone.now)
    kind = models.CharField(max_length=40)
    message = models.TextField()
    actor = models.CharField(max_length=200)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    job = models.ForeignKey(Job, models.CASCADE, null=True, related_name="events")
    node = models.CharField(max_length=128, blank=True, db_index=True)

    class Meta:
        ordering = ["id"]
        verbose_name_plural = "audit log"

    def __str__(self) -> str:
        return self.message
