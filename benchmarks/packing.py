"""How much of a cluster's GPU capacity placement can allocate, by the method of Weng et al. (ATC '23).

python -m benchmarks.packing NODES.csv PODS.csv --seeds 10
"""

import argparse
import json
import random
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, pstdev

from scheduler.core import WHOLE_GPU, Constraints, Demand, DeviceView, JobView, NodeView, RoleView
from scheduler.core.cluster import Cluster, Layout
from scheduler.core.draft import MIX_SAMPLE
from scheduler.core.placement import place
from scheduler.simulation import InputError
from scheduler.simulation.tables import read_rows

DEMAND_OVER_CAPACITY = 1.3
# Each pass learns the mix of shapes afresh from earlier pods, and places as many again as came before.
FIRST_PASS = 50


def read_nodes(path: Path) -> list[NodeView]:
    return [
        NodeView(
            id=number,
            name=row.text("sn"),
            cpu_milli=row.whole("cpu_milli"),
            memory=row.whole("memory_mib") << 20,
            devices=tuple(
                DeviceView(device, row.text("model")) for device in range(row.whole("gpu", 0, 128))
            ),
        )
        for number, row in enumerate(read_rows(path, ["sn", "cpu_milli", "memory_mib", "gpu", "model"]))
    ]


def read_pods(path: Path) -> list[RoleView]:
    pods = []
    for row in read_rows(path, ["cpu_milli", "memory_mib", "num_gpu", "gpu_milli"]):
        devices, share = row.whole("num_gpu"), row.whole("gpu_milli", 0, WHOLE_GPU)
        if devices > 1 and share < WHOLE_GPU:
            raise row.error("a pod with several GPUs must take them whole")
        demand = Demand(devices * share, row.whole("cpu_milli"), row.whole("memory_mib") << 20)
        models = frozenset(filter(None, row.text("gpu_spec").split("|")))
        pods.append(RoleView("pod", demand, constraints=Constraints(gpu_models=models)))
    return pods


def arrivals(pods: Sequence[RoleView], capacity: int, seed: int) -> list[RoleView]:
    """The pods shuffled, then thinned or added to until they ask for 130% of the GPUs."""
    chance, limit = random.Random(seed), DEMAND_OVER_CAPACITY * capacity
    order = chance.sample(pods, len(pods))
    demand = sum(pod.demand.gpu_milli for pod in order)
    if demand > limit:
        while demand > limit:
            demand -= order.pop().demand.gpu_milli
        return order
    while (demand := demand + (pod := chance.choice(pods)).demand.gpu_milli) <= limit:
        order.append(pod)
    return order


def allocated_percent(nodes: Sequence[NodeView], pods: Sequence[RoleView], seed: int) -> float:
    capacity = WHOLE_GPU * sum(len(node.devices) for node in nodes)
    order = arrivals(pods, capacity, seed)
    rooms, allocated, first = None, 0, 0
    while first < len(order):
        last = max(2 * first, FIRST_PASS)
        cluster = Cluster(Layout(nodes, order[max(first - MIX_SAMPLE, 0) : first].copy), rooms)
        for pod in order[first:last]:
            if slots := place(cluster, JobView(0, (pod,))):
                cluster.take(slots)
                allocated += pod.demand.gpu_milli
        rooms, first = cluster.rooms, last
    return 100 * allocated / capacity


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=Path)
    parser.add_argument("pods", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    try:
        nodes, pods = read_nodes(options.nodes), read_pods(options.pods)
    except InputError as error:
        parser.error(str(error))
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    if not any(node.devices for node in nodes) or not any(pod.demand.gpu_milli for pod in pods):
        parser.error("there must be a node that has a GPU and a pod that asks for one")
    figures = [allocated_percent(nodes, pods, seed) for seed in range(options.seeds)]
    print(json.dumps({"allocated_percent": round(fmean(figures), 2), "deviation": round(pstdev(figures), 2)}))


if __name__ == "__main__":
    main()
