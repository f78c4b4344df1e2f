from pathlib import Path
from typing import Protocol

from muster.protocol import Inventory, Observation, Order


class Driver(Protocol):
    """The agent calls `wait` and `wake` at any time, and the rest one at a time."""

    def inventory(self) -> Inventory: ...

    def apply(self, orders: list[Order]) -> None:
        """Makes the replicas match the orders, without waiting. Kills any that has no order."""

    def observe(self) -> list[Observation]: ...

    def log_path(self, key: str) -> Path: ...

    def forget(self, key: str) -> None:
        """Removes all trace of a replica that is over."""

    def wait(self, seconds: float) -> None:
        """Returns early when there may be something new to observe."""

    def wake(self) -> None: ...

    def close(self) -> None:
        """Leaves the replicas running, for the next agent to adopt."""
