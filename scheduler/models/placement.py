from django.db import models
from django.db.models import Q

from jobs.models import Replica
from scheduler.core import WHOLE_GPU
from scheduler.models.node import Device, Node


class Placement(models.Model):
    """A replica's share of a node. It is held until the replica's processes are known to be gone."""

    replica = models.OneToOneField(Replica, models.CASCADE, related_name="placement")
    node = models.ForeignKey(Node, models.PROTECT, related_name="placements")
    gpu_milli = models.BigIntegerField()
    cpu_milli = models.BigIntegerField()
    memory = models.BigIntegerField()
    gpu_memory = models.BigIntegerField(default=0)
    held = models.BooleanField(default=True)

    class Meta:
        indexes = [models.Index(fields=["node"], condition=Q(held=True), name="held_placements")]

    def __str__(self) -> str:
        return self.replica.whereabouts


class DeviceShare(models.Model):
    placement = models.ForeignKey(Placement, models.CASCADE, related_name="shares")
    device = models.ForeignKey(Device, models.PROTECT, related_name="shares")
    milli = models.PositiveIntegerField()
    # Repeats the placement's flag, so that the database itself refuses to hand out a GPU twice.
    held = models.BooleanField(default=True)

    class Meta:
        indexes = [models.Index(fields=["device"], condition=Q(held=True), name="held_shares")]
        constraints = [
            models.UniqueConstraint(
                fields=["device"], condition=Q(held=True, milli=WHOLE_GPU), name="gpu_held_once"
            )
        ]

    def __str__(self) -> str:
        return f"{self.milli / WHOLE_GPU:g} of {self.device}"
