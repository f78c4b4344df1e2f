"""Who holds what on each node, for showing to people."""

from django.db.models import F, Prefetch, QuerySet

from scheduler.models import Device, DeviceShare, Node, Placement


def nodes_with_occupancy() -> QuerySet[Node]:
    """Their `placements`, `devices` and devices' `shares` hold only what is current. Four queries in all."""
    placements = Placement.objects.filter(held=True)
    shares = DeviceShare.objects.filter(held=True).annotate(job_id=F("placement__replica__attempt__job"))
    return (
        Node.objects.known()
        .select_related("agent")
        .prefetch_related(
            Prefetch("placements", placements),
            Prefetch("devices", Device.objects.filter(present=True)),
            Prefetch("devices__shares", shares),
        )
    )
