"""This process's place in its job, read from what Muster, torchrun or a batch script has set."""

from __future__ import annotations

import os
import signal
from dataclasses import dataclass
from typing import Callable, TypeVar

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Place:
    """A rank among the processes that train in step. A rank beyond them is a bystander's."""

    rank: int
    world_size: int
    # Where the agreement is hosted, if Muster does not say.
    leader_host: str | None = None

    @property
    def trains(self) -> bool:
        return self.rank < self.world_size

    @property
    def hosts_agreement(self) -> bool:
        if "MUSTER_AGREEMENT" in os.environ and "MUSTER_RANK" in os.environ and under_torchrun():
            # The port is held on the first replica, where an elastic rendezvous may not put rank 0.
            return os.environ["MUSTER_RANK"] == "0" and first_in_replica()
        return self.rank == 0


def find_place(rank: int | None, world_size: int | None, fallback: Place | None) -> Place:
    """Arguments come first, then a launcher's variables, then Muster's, then the framework's `fallback`."""
    if rank is not None or world_size is not None:
        return _checked_place(rank, world_size, "rank", "world_size")
    replica = _replica_place()
    if replica and not (replica.trains and _launcher_knows_better()):
        return replica
    if fallback and not replica:
        return fallback
    world_size = number_from_environment("WORLD_SIZE", int, 1)
    rank = number_from_environment("RANK", int, 0) if "RANK" in os.environ or world_size == 1 else None
    return _checked_place(rank, world_size, "RANK", "WORLD_SIZE")


def _replica_place() -> Place | None:
    if "MUSTER_RANK" not in os.environ:
        return None
    replicas = number_from_environment("MUSTER_WORLD_SIZE", int, 1)
    trainers = number_from_environment("MUSTER_TRAINERS", int, replicas)
    return Place(number_from_environment("MUSTER_RANK", int, 0), trainers, os.environ.get("MASTER_ADDR"))


def _launcher_knows_better() -> bool:
    """Whether RANK and WORLD_SIZE count processes, rather than repeat Muster's count of replicas."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return False
    return under_torchrun() or os.environ["WORLD_SIZE"] != os.environ.get("MUSTER_WORLD_SIZE")


def _checked_place(rank: int | None, world_size: int | None, rank_name: str, size_name: str) -> Place:
    if not isinstance(rank, int) or not isinstance(world_size, int) or not 0 <= rank < world_size:
        raise ValueError(
            f"{rank_name} and {size_name} must both be given, with 0 <= {rank_name} < {size_name}; "
            f"they are {rank!r} and {world_size!r}"
        )
    return Place(rank, world_size, os.environ.get("MASTER_ADDR"))


def in_muster() -> bool:
    return bool(os.environ.get("MUSTER_JOB"))


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def first_in_replica() -> bool:
    """False only for a process that certainly shares its machine with an earlier rank."""
    return not under_torchrun() or os.environ.get("LOCAL_RANK", "0") == "0"


def notice_signal() -> signal.Signals:
    name = os.environ.get("MUSTER_SIGNAL") or "SIGTERM"
    if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
        raise ValueError(f"MUSTER_SIGNAL must name a signal that can be caught, like SIGTERM, not {name!r}")
    return signal.Signals[name]


def grace_seconds() -> float:
    return number_from_environment("MUSTER_GRACE", float, float("inf"))


def number_from_environment(name: str, kind: Callable[[str], Number], default: Number) -> Number:
    text = os.environ.get(name)
    try:
        return kind(text) if text else default
    except ValueError:
        raise ValueError(f"{name} must be a number, not {text!r}") from None


def split_address(address: str) -> tuple[str, int]:
    """Splits `host:port`, where an IPv6 host is in brackets."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{address!r} is not a host:port address")
    return host.strip("[]"), int(port)
