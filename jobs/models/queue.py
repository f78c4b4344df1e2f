from datetime import timedelta

from django.conf import settings
from django.db import models


class Queue(models.Model):
    """A team's share of the cluster."""

    name = models.SlugField(max_length=63, unique=True)
    members = models.ManyToManyField(
        settings.AUTH_USER_MODEL,
        related_name="queues",
        blank=True,
        help_text="Members may submit here and see each other's jobs; admins always may. "
        "A job runs as its agent's Unix account, so add only people you would trust with that.",
    )
    max_grace = models.DurationField(
        default=timedelta(hours=1), help_text="The longest that a job may take to save once told to stop."
    )

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name
