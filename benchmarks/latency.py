"""Seconds from submission until 8 of 8 replicas have started on 4 local nodes: idle, and over a victim."""

import json
import random
import statistics
import tempfile
import time
from argparse import ArgumentParser
from pathlib import Path

from benchmarks.local import local_muster
from muster.client import Client

REPLICAS = 8
GIVE_UP_SECONDS = 90


def start_gang(client: Client, priority: int = 0, then: str = "") -> tuple[int, float]:
    """Each replica first writes down the time, so the figure owes nothing to Muster's own records."""
    with tempfile.TemporaryDirectory() as folder:
        command = f"date +%s.%N > {folder}/$MUSTER_RANK; {then}"
        worker = {"replicas": REPLICAS, "resources": {"gpu": 1}, "command": command}
        submitted = time.time()
        job = client.submit({"priority": priority, "roles": {"worker": worker}})["id"]
        while (
            len(stamps := [text for path in Path(folder).iterdir() if (text := path.read_text())]) < REPLICAS
        ):
            if time.time() - submitted > GIVE_UP_SECONDS:
                raise TimeoutError(client.job(job)["reason"])
            time.sleep(0.02)
        return job, max(map(float, stamps)) - submitted


def on_an_idle_cluster(client: Client) -> float:
    job, seconds = start_gang(client)
    client.wait(job)
    return seconds


def over_a_victim(client: Client) -> float:
    victim, _ = start_gang(client, then="exec sleep 300")
    rest()
    urgent, seconds = start_gang(client, priority=1)
    client.cancel(victim)
    for job in (urgent, victim):
        client.wait(job)
    return seconds


def rest() -> None:
    """For a random time, so that no run is in step with the scheduler's tick."""
    time.sleep(0.5 + random.random())


def measure(runs: int, history: int) -> dict[str, dict[str, float]]:
    figures = {}
    with local_muster("--nodes", "4", "--gpus", "2", history=history) as local:
        for case in (on_an_idle_cluster, over_a_victim):
            seconds = []
            for _ in range(runs):
                rest()
                seconds.append(round(case(local.client), 3))
            figures[case.__name__] = {
                "median": statistics.median(seconds),
                "min": min(seconds),
                "max": max(seconds),
            }
    return figures


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--history", type=int, default=0, help="finished jobs to start with")
    print(json.dumps(measure(**vars(parser.parse_args())), indent=2))


if __name__ == "__main__":
    main()
