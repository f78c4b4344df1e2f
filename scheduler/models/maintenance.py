from datetime import datetime, timedelta

from django.db import models

from scheduler.models.node import Node, NodeQuerySet

# Jobs are stopped this long before a window, so that they have saved when it starts.
CLEARING = timedelta(minutes=5)


class Maintenance(models.Model):
    """A window in which some nodes run nothing. It is deleted when it ends."""

    nodes = models.ManyToManyField(Node, related_name="+", blank=True, help_text="Empty: every node.")
    starts_at = models.DateTimeField()
    ends_at = models.DateTimeField()
    reason = models.TextField(blank=True)

    class Meta:
        ordering = ["starts_at", "id"]

    def __str__(self) -> str:
        return f"Maintenance from {self.starts_at:%F %H:%M} to {self.ends_at:%F %H:%M} UTC" + (
            f": {self.reason}" if self.reason else "."
        )

    @property
    def closes_at(self) -> datetime:
        return self.starts_at - CLEARING

    def affected(self) -> NodeQuerySet:
        named = [node.pk for node in self.nodes.all()]
        return Node.objects.known().filter(pk__in=named) if named else Node.objects.known()
