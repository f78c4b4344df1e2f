"""The CPU and memory of a `muster up` with 4 local nodes that has run one job and now has nothing to do."""

import json
import time
from argparse import ArgumentParser

import psutil

from benchmarks.latency import on_an_idle_cluster
from benchmarks.local import local_muster


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(times.user + times.system for times in (process.cpu_times() for process in processes))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    seconds = parser.parse_args().seconds
    with local_muster("--nodes", "4", "--gpus", "2") as local:
        on_an_idle_cluster(local.client)
        time.sleep(2)
        processes = local.processes()
        before = cpu_seconds(processes)
        time.sleep(seconds)
        figures = {
            "percent_of_a_core": round(100 * (cpu_seconds(processes) - before) / seconds, 2),
            "resident_mb": local.resident_mb(),
            "processes": len(processes),
        }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
