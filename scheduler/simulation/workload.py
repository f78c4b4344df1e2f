"""What a simulation is given."""

from dataclasses import dataclass

from scheduler.core import DeviceView, JobView, NodeView, QueueView


class InputError(ValueError):
    """The input cannot be simulated. The message names the cause and, for a file, the line."""


@dataclass(frozen=True, slots=True)
class SimulatedJob:
    # The job as it is submitted. With no speed curve it runs in proportion to its size, however spread.
    view: JobView
    # Running time at the size asked for, on the fewest nodes. No policy sees it.
    duration: float
    # What to call it in an error.
    name: str = ""


@dataclass(frozen=True, slots=True)
class Fault:
    node: int
    start: float
    end: float


@dataclass(frozen=True, slots=True)
class Workload:
    jobs: tuple[SimulatedJob, ...]
    nodes: tuple[NodeView, ...]
    queues: tuple[QueueView, ...] = ()
    faults: tuple[Fault, ...] = ()


def uniform_nodes(count: int, gpus: int, cpu_milli: int = 0, memory: int = 0) -> tuple[NodeView, ...]:
    devices = tuple(map(DeviceView, range(gpus)))
    return tuple(NodeView(node, f"node-{node}", cpu_milli, memory, devices) for node in range(count))
