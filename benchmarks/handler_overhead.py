"""What `handler.run` adds to a step: python -m benchmarks.handler_overhead

Two real ranks, reporting to an agent's folder, time an empty step with and without the handler.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

from muster_runtime import WorkerPreemptionHandler

RANKS = 2
ROUNDS = 9


def empty_step(_: int) -> None:
    pass


def microseconds_per_step(step: Callable[[int], None], steps: int) -> float:
    started = time.perf_counter()
    for number in range(steps):
        step(number)
    return (time.perf_counter() - started) / steps * 1e6


def measure_rank(steps: int, directory: str) -> dict[str, float]:
    with WorkerPreemptionHandler(save=id, restore=id, checkpoint_dir=directory) as handler:
        calls = {"bare_us": partial(empty_step), "handled_us": partial(handler.run, empty_step)}
        rounds = [
            {name: microseconds_per_step(call, steps) for name, call in calls.items()} for _ in range(ROUNDS)
        ]
    return {name: statistics.median(timings[name] for timings in rounds) for name in calls}


def measure(steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        env = {"WORLD_SIZE": str(RANKS), "MASTER_ADDR": "127.0.0.1", "MUSTER_REPORT_DIR": directory}
        command = [sys.executable, "-m", __spec__.name, f"--steps={steps}", f"--as-rank-in={directory}"]
        ranks = [
            subprocess.Popen(command, env={**os.environ, **env, "RANK": str(rank)}, stdout=subprocess.PIPE)
            for rank in range(RANKS)
        ]
        results = [json.loads(rank.communicate()[0]) for rank in ranks]
    slowest = max(results, key=lambda result: result["handled_us"])
    return {**slowest, "overhead_us": slowest["handled_us"] - slowest["bare_us"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="steps in each timed round")
    parser.add_argument("--as-rank-in", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    steps, directory = arguments.steps, arguments.as_rank_in
    result = measure_rank(steps, directory) if directory else measure(steps)
    print(json.dumps({name: round(value, 3) for name, value in result.items()}))


if __name__ == "__main__":
    main()
