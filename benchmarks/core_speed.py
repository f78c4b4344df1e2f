"""How long the scheduler's core takes, in seconds of process CPU time.

python -m benchmarks.core_speed [--policy P]
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

from scheduler.core import POLICIES, WHOLE_GPU, Demand, JobView, Phase, RoleView, Slot, Snapshot, decide
from scheduler.simulation import SimulatedJob, Workload, simulate, uniform_nodes

GIB = 1 << 30
HOUR = 3600.0
ONE_GPU = Demand(WHOLE_GPU, 4000, 16 * GIB)
NODES = partial(uniform_nodes, gpus=8, cpu_milli=96_000, memory=768 * GIB)


def job(number: int, replicas: int = 1, demand: Demand = ONE_GPU, at: float = 0.0) -> JobView:
    role = RoleView("worker", demand, replicas, replicas, replicas)
    return JobView(number, (role,), submitted_at=at, checkpoints=True, owner=f"user-{number % 20}")


def empty_cluster(scale: int) -> Snapshot:
    return Snapshot(0.0, NODES(1000 * scale), tuple(job(number) for number in range(3000 * scale)))


def mixed_shapes(scale: int) -> Snapshot:
    """The same, with eight sizes of CPU and memory, so that placement has fragmentation to weigh."""
    demands = [Demand(WHOLE_GPU, cpus * 1000, cpus * 4 * GIB) for cpus in range(2, 18, 2)]
    chance = random.Random(0)
    jobs = tuple(job(number, demand=chance.choice(demands)) for number in range(3000 * scale))
    return Snapshot(0.0, NODES(1000 * scale), jobs)


def full_cluster(scale: int, running_for: float = HOUR) -> Snapshot:
    """Every GPU runs a job of its own, and gangs of 1 to 32 wait."""
    nodes, chance = NODES(1000 * scale), random.Random(0)
    slots = [Slot("worker", 0, node.id, ONE_GPU, (device.id,)) for node in nodes for device in node.devices]
    running = [replace(job(number), phase=Phase.RUNNING, slots=(slot,)) for number, slot in enumerate(slots)]
    waiting = [job(len(slots) + n, chance.choice([1, 1, 2, 4, 8, 32]), at=1.0) for n in range(10_000 * scale)]
    return Snapshot(running_for, nodes, (*running, *waiting))


def busy_trace(jobs: int) -> Workload:
    """Heavy-tailed jobs that ask for about 10% more than 256 GPUs can give, so a backlog builds."""
    chance, trace, at = random.Random(0), [], 0.0
    for number in range(jobs):
        at += chance.expovariate(1 / 150)
        view = job(number, chance.choice([1, 1, 1, 1, 1, 2, 4, 8, 8, 16]), at=at)
        trace.append(SimulatedJob(replace(view, owner=""), chance.lognormvariate(7.9, 1.6)))
    return Workload(tuple(trace), NODES(32))


def cpu_seconds(work: Callable[[], object], repeats: int) -> float:
    timings = []
    for _ in range(repeats):
        began = time.process_time()
        work()
        timings.append(time.process_time() - began)
    return round(median(timings), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", choices=POLICIES, default=POLICIES[0])
    policy = parser.parse_args().policy
    cases: dict[str, Callable[[int], Snapshot]] = {
        "place_3000": empty_cluster,
        "place_3000_of_mixed_shapes": mixed_shapes,
        "full_with_10000_waiting": full_cluster,
        "full_with_10000_waiting_to_preempt": partial(full_cluster, running_for=10 * HOUR),
    }
    for name, snapshot in cases.items():
        once, tenfold = (cpu_seconds(partial(decide, snapshot(scale), policy), 3) for scale in (1, 10))
        print(
            json.dumps(
                {"case": name, "seconds": once, "at_ten_times": tenfold, "ratio": round(tenfold / once, 1)}
            )
        )
    seconds = cpu_seconds(partial(simulate, busy_trace(10_000), policy), 1)
    print(json.dumps({"case": "simulate_10000_jobs", "seconds": seconds}))


if __name__ == "__main__":
    main()
