"""What a policy sees (a snapshot) and what it answers (a plan). Times are seconds on the caller's clock."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

WHOLE_GPU = 1000


@dataclass(frozen=True, slots=True)
class Demand:
    """What one replica needs. `gpu_milli` is a share of one device, or a multiple of WHOLE_GPU."""

    gpu_milli: int = 0
    cpu_milli: int = 0
    memory: int = 0

    @property
    def device_count(self) -> int:
        return -(-self.gpu_milli // WHOLE_GPU)

    @property
    def device_share(self) -> int:
        return min(self.gpu_milli, WHOLE_GPU)


@dataclass(frozen=True, slots=True)
class DeviceView:
    id: int
    model: str = ""
    memory: int = 0


@dataclass(frozen=True, slots=True)
class NodeView:
    id: int
    name: str
    cpu_milli: int
    memory: int
    devices: tuple[DeviceView, ...] = ()
    # A gang stays in one pool. A gang that checkpoints also stays on nodes that see one store.
    pool: str = "default"
    store: str = ""
    # Why nothing new may be placed here, in a word ("draining"); empty when it may.
    closed: str = ""


@dataclass(frozen=True, slots=True)
class Slot:
    """One replica's share of a node."""

    role: str
    index: int
    node: int
    demand: Demand
    devices: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class RoleView:
    name: str
    demand: Demand
    min: int = 1
    max: int = 1
    count: int = 1


class Phase(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    STOPPING = "stopping"


@dataclass(frozen=True, slots=True)
class JobView:
    id: int
    roles: tuple[RoleView, ...]
    phase: Phase = Phase.WAITING
    slots: tuple[Slot, ...] = ()
    priority: int = 0
    submitted_at: float = 0.0
    queue: str = "default"
    owner: str = ""
    checkpoints: bool = False
    # Where it must resume; None until it has run.
    pool: str | None = None
    store: str | None = None
    # Nodes it failed on: used only if it fits nowhere else.
    avoid: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True)
class Snapshot:
    now: float
    nodes: tuple[NodeView, ...]
    jobs: tuple[JobView, ...]
    # Room that no live job owns but that is not free: replicas not yet known to be gone.
    stranded: tuple[Slot, ...] = ()


class StopCause(StrEnum):
    PRIORITY = "priority"
    RECLAIM = "reclaim"
    FAIRNESS = "fairness"


@dataclass(frozen=True, slots=True)
class Start:
    job: int
    slots: tuple[Slot, ...]


@dataclass(frozen=True, slots=True)
class Stop:
    job: int
    cause: StopCause
    beneficiary: int


@dataclass(frozen=True, slots=True)
class Resize:
    job: int
    role: str
    replicas: int
    # Who gets the room that a shrink frees; None when the job grows.
    beneficiary: int | None = None


@dataclass(slots=True)
class Plan:
    starts: list[Start] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    resizes: list[Resize] = field(default_factory=list)
    # A sentence for each job that goes on waiting.
    reasons: Mapping[int, str] = field(default_factory=dict)
