"""How many jobs a second `muster up` accepts, and runs through 8 slots; and how long `ps` takes."""

import json
import os
import subprocess
import sys
import time
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.local import Local, local_muster
from muster.client import LIVE_STATES, Client

CLIENTS, SUBMISSIONS, TRIVIAL_JOBS, ARRAY, REPEATS = 8, 1000, 100, 1000, 7
TRIVIAL = {"roles": {"worker": {"command": ["true"], "resources": {"gpu": 1}}}}
HELD = {**TRIVIAL, "suspend": True}


def trivial_jobs_a_second(local: Local) -> float:
    """From the first submission until the last job has ended."""
    began = time.perf_counter()
    ids = [local.client.submit(TRIVIAL)["id"] for _ in range(TRIVIAL_JOBS)]
    while local.client.jobs(states=LIVE_STATES, limit=1):
        time.sleep(0.05)
    seconds = time.perf_counter() - began
    if any(local.client.job(job)["state"] != "succeeded" for job in ids):
        sys.exit("a job failed")
    return TRIVIAL_JOBS / seconds


def ps_seconds(local: Local) -> float:
    def once() -> float:
        began, env = time.perf_counter(), os.environ | {"MUSTER_HOME": str(local.home)}
        subprocess.run([sys.executable, "-m", "muster", "ps"], env=env, check=True, capture_output=True)
        return time.perf_counter() - began

    return median(once() for _ in range(REPEATS))


def submissions_a_second(local: Local) -> float:
    """Each is suspended, as Slurm's are held, and is on disk before it is acknowledged."""

    def submit_share(client: Client) -> None:
        for _ in range(SUBMISSIONS // CLIENTS):
            client.submit(HELD)

    clients = [local.connect() for _ in range(CLIENTS)]
    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(submit_share, clients))
    return SUBMISSIONS / (time.perf_counter() - began)


def array_of_1000_seconds(local: Local) -> float:
    def once() -> float:
        began = time.perf_counter()
        local.client.submit({**HELD, "array": ARRAY})
        return time.perf_counter() - began

    return median(once() for _ in range(REPEATS))


def measure(history: int) -> dict[str, float]:
    with local_muster("--nodes", "4", "--gpus", "2", history=history) as local:
        cases = (trivial_jobs_a_second, ps_seconds, submissions_a_second, array_of_1000_seconds)
        figures = {case.__name__: round(case(local), 3) for case in cases}
        return figures | {"resident_mb": local.resident_mb()}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--history", type=int, default=0, help="finished jobs to start with")
    print(json.dumps(measure(parser.parse_args().history), indent=2))


if __name__ == "__main__":
    main()
