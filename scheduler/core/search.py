"""An exhaustive but bounded search for how roles that compete for the same nodes can share them."""

from collections.abc import Iterable, Iterator, Sequence

from scheduler.core.model import RoleView
from scheduler.core.room import Room

MOST_STEPS = 4000

Counts = tuple[int, ...]


class SearchTooLarge(Exception):
    """The search gave up, so the gang may or may not fit."""


def search(rooms: Iterable[Room], roles: Sequence[RoleView], counts: Counts) -> dict[int, Counts] | None:
    """How many replicas of each role to put on which node, or None if there is no way."""
    ways: dict[Counts, dict[int, Counts]] = {counts: {}}
    steps = 0
    for room in rooms:
        before = list(ways.items())
        for load in _loads(room, roles, counts):
            for left, way in before:
                if (steps := steps + 1) > MOST_STEPS:
                    raise SearchTooLarge
                taken = tuple(map(min, left, load))
                rest = tuple(wanted - placed for wanted, placed in zip(left, taken, strict=True))
                if not any(rest):
                    return way | {room.node.id: taken}
                if rest not in ways:
                    ways[rest] = way | {room.node.id: taken}
    return None


def _loads(room: Room, roles: Sequence[RoleView], counts: Counts) -> Iterator[Counts]:
    """Every count of the earlier roles that the room holds, each with as many of the last as then fit."""
    most = min(room.capacity(roles[0]), counts[0])
    if len(roles) == 1:
        yield (most,)
        return
    room = room.copy()
    for count in range(most + 1):
        if count:
            room.fill(roles[0], [count])
        for rest in _loads(room, roles[1:], counts[1:]):
            yield (count, *rest)
