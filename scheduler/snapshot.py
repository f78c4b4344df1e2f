"""Reads the database into the core's plain data. It touches live rows only."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime

from django.db.models import Q

from jobs.models import Job, Role
from jobs.states import LIVE_REPLICA_STATES, JobState
from scheduler.core import Demand, DeviceView, JobView, NodeView, Phase, RoleView, Slot, Snapshot, never_fits
from scheduler.models import Blame, Device, DeviceShare, Node, Placement

_PHASES: dict[str, Phase] = {
    JobState.QUEUED: Phase.WAITING,
    JobState.STARTING: Phase.RUNNING,
    JobState.RUNNING: Phase.RUNNING,
    JobState.STOPPING: Phase.STOPPING,
}


def take_snapshot(now: datetime) -> tuple[Snapshot, dict[int, Job]]:
    """Placements are read before jobs, so room that changes hands meanwhile looks taken rather than free."""
    nodes = node_views()
    slots, stranded = _slots()
    due = Job.objects.filter(Q(not_before=None) | Q(not_before__lte=now), state__in=_PHASES)
    jobs = due.select_related("queue", "owner").defer("spec_json").in_bulk()
    roles, avoid = defaultdict(list), defaultdict(set)
    for role in Role.objects.filter(job__state__in=_PHASES):
        roles[role.job_id].append(role)
    for job_id, node_id in Blame.objects.filter(job__state=JobState.QUEUED).values_list("job", "node"):
        avoid[job_id].add(node_id)
    views = [
        _job_view(
            job, roles[job.pk], slots.pop(job.pk, []) if job.state != JobState.QUEUED else [], avoid[job.pk]
        )
        for job in jobs.values()
        if roles[job.pk]
    ]
    stranded += [slot for leftovers in slots.values() for slot in leftovers]
    return Snapshot(now.timestamp(), nodes, tuple(views), tuple(stranded)), jobs


def why_it_never_fits(job: Job, roles: Sequence[Role]) -> str | None:
    return never_fits(_job_view(job, roles), node_views())


def node_views() -> tuple[NodeView, ...]:
    devices = defaultdict(list)
    for node_id, *device in Device.objects.filter(present=True).values_list("node", "pk", "model", "memory"):
        devices[node_id].append(DeviceView(*device))
    return tuple(
        NodeView(
            id=node.pk,
            name=node.name,
            cpu_milli=node.cpu_milli,
            memory=node.memory,
            devices=tuple(devices[node.pk]),
            pool=node.pool,
            store=node.store,
            closed=node.closed,
        )
        for node in Node.objects.known()
    )


def _slots() -> tuple[dict[int, list[Slot]], list[Slot]]:
    """The held room of live replicas by job, and that of ended ones."""
    devices = defaultdict(list)
    for placement_id, device_id in DeviceShare.objects.filter(held=True).values_list("placement", "device"):
        devices[placement_id].append(device_id)
    by_job, stranded = defaultdict(list), []
    columns = ("replica__attempt__job", "replica__state", "replica__role", "replica__index", "node", "pk")
    rows = Placement.objects.filter(held=True).values_list(*columns, "gpu_milli", "cpu_milli", "memory")
    for job_id, state, role, index, node_id, placement_id, *demand in rows:
        slot = Slot(role, index, node_id, Demand(*demand), tuple(devices[placement_id]))
        (by_job[job_id] if state in LIVE_REPLICA_STATES else stranded).append(slot)
    return by_job, stranded


def _job_view(
    job: Job, roles: Sequence[Role], slots: Iterable[Slot] = (), avoid: Iterable[int] = ()
) -> JobView:
    return JobView(
        id=job.pk or 0,
        roles=tuple(map(_role_view, roles)),
        phase=_PHASES.get(job.state, Phase.WAITING),
        slots=tuple(slots),
        priority=job.priority,
        submitted_at=job.submitted_at.timestamp(),
        queue=job.queue.name,
        owner=job.owner.get_username(),
        checkpoints=job.checkpoints,
        pool=job.pool or None,
        store=job.store or None,
        avoid=frozenset(avoid),
    )


def _role_view(role: Role) -> RoleView:
    low, high = (role.count, role.count) if role.pinned else (role.min, role.max)
    return RoleView(role.name, Demand(role.gpu_milli, role.cpu_milli, role.memory), low, high, role.count)
