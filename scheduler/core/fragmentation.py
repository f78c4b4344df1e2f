"""How much of a node's free GPU the cluster's usual replicas could still use.

After Weng et al., "Beware of Fragmentation" (ATC '23). Their measure asks whether one more replica fits;
this one also asks how many, and so sees CPU or memory running out several placements ahead.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from scheduler.core.model import WHOLE_GPU, Constraints, Demand, NodeView, RoleView
from scheduler.core.room import Room

MOST_SHAPES = 64

Floats = NDArray[np.float64]


class Mix:
    """The commonest shapes among some GPU replicas, and how common each is."""

    def __init__(self, roles: Iterable[RoleView]) -> None:
        seen = Counter([(role.demand, role.constraints) for role in roles if role.demand.gpu_milli])
        self._seen: list[tuple[tuple[Demand, Constraints], int]] = seen.most_common(MOST_SHAPES)
        self._weights: dict[object, Floats] = {}

    def losses(self, rooms: Sequence[Room], role: RoleView, count: int) -> list[tuple[int, int | None]]:
        """For each room, the least usable GPU that `count` replicas would cost, and on which device."""
        if not rooms or all(shape == (role.demand, role.constraints) for shape, _ in self._seen):
            # With one shape in use, whatever is left suits it equally well.
            return [(0, None)] * len(rooms)
        choices = [
            (position, device, after)
            for position, room in enumerate(rooms)
            for device, after in _outcomes(room, role, count)
        ]
        usable = self._usable([*rooms, *(after for _, _, after in choices)])
        best: dict[int, tuple[int, int | None]] = {}
        for (position, device, _), left in zip(choices, usable[len(rooms) :], strict=True):
            loss = round(usable[position] - left)
            if position not in best or loss < best[position][0]:
                best[position] = (loss, device)
        return list(best.values())

    @cached_property
    def _shapes(self) -> Floats:
        demands = [demand for (demand, _), _ in self._seen]
        rows = [(each.device_share, each.device_count, each.cpu_milli, each.memory) for each in demands]
        # Asking for none is taken as asking for next to none, which keeps every division defined.
        return np.maximum(np.array(rows, dtype=np.float64).T, 1e-9)

    def _usable(self, rooms: Sequence[Room]) -> list[float]:
        share, devices, cpu, memory = self._shapes
        widest = max(len(room.shares) for room in rooms)
        table = np.array(
            [
                (room.cpu_milli, room.memory, *room.shares.values(), *[0] * (widest - len(room.shares)))
                for room in rooms
            ],
            dtype=np.float64,
        ).clip(min=0)
        free = table[:, 2:, None]
        per_device = np.floor(free / share)
        by_host = np.floor(np.minimum(table[:, :1] / cpu, table[:, 1:2] / memory))
        replicas = np.minimum(np.floor(per_device.sum(axis=1) / devices), by_host)
        filled = replicas * share * devices
        reachable = (free * (per_device > 0)).sum(axis=1) * (replicas > 0)
        weights = np.array([self._weights_on(room.node) for room in rooms])
        usable: list[float] = ((filled + reachable) * weights).sum(axis=1).tolist()
        return usable

    def _weights_on(self, node: NodeView) -> Floats:
        """How common each shape is, or zero if it may not use the node."""
        if node.id not in self._weights:
            models = {device.model for device in node.devices}
            counts = [
                count
                * (rules.allows(node) and not (rules.gpu_models and rules.gpu_models.isdisjoint(models)))
                for (_, rules), count in self._seen
            ]
            self._weights[node.id] = np.array(counts) / sum(count for _, count in self._seen)
        return self._weights[node.id]


def _outcomes(room: Room, role: RoleView, count: int) -> Iterable[tuple[int | None, Room]]:
    """The room after each different way of adding the replicas. Only a lone fraction has a choice."""
    devices: list[int | None] = [None]
    if count == 1 and 0 < role.demand.gpu_milli < WHOLE_GPU:
        by_free_share = {room.shares[device]: device for device in reversed(room.device_capacities(role))}
        devices = [by_free_share[share] for share in sorted(by_free_share)]
    for device in devices:
        after = room.copy()
        after.fill(role, range(count), device)
        yield device, after
