"""One scheduling pass."""

from collections.abc import Callable

from scheduler.core.draft import Draft
from scheduler.core.model import Plan, Snapshot
from scheduler.core.policies.arrival import fifo, firstfit
from scheduler.core.settings import Settings

_POLICIES: dict[str, Callable[[Draft], None]] = {"fifo": fifo, "firstfit": firstfit}
POLICIES = tuple(_POLICIES)


def decide(snapshot: Snapshot, policy: str, settings: Settings | None = None) -> Plan:
    """What to start, stop and resize now. The same snapshot always gives the same plan."""
    return deliberate(snapshot, policy, settings).plan()


def deliberate(snapshot: Snapshot, policy: str, settings: Settings | None = None) -> Draft:
    if policy not in _POLICIES:
        raise ValueError(f"unknown policy {policy!r}; choose from {', '.join(POLICIES)}")
    draft = Draft(snapshot, settings or Settings())
    _POLICIES[policy](draft)
    return draft
