"""1,000 agents of 8 GPUs and 10,000 waiting jobs, on PostgreSQL and Redis, with one web process."""

import asyncio
import json
import sys
import tempfile
import threading
import time
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import psutil
import psycopg

from benchmarks.crowd import LightAgent
from benchmarks.local import add_history
from muster.client import Client
from tests.support.production import production

GANG, GANGS = 1024, 3
GIVE_UP_SECONDS = 90


def wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + GIVE_UP_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("gave up waiting")
        time.sleep(0.1)


def start_crowd(count: int, port: int, token: str) -> list[LightAgent]:
    agents = [LightAgent(number, port, token) for number in range(count)]

    async def run() -> None:
        await asyncio.gather(*(agent.run() for agent in agents))

    threading.Thread(target=asyncio.run, args=(run(),), daemon=True).start()
    wait_for(lambda: all(agent.joined for agent in agents))
    return agents


def gang_seconds(client: Client, agents: list[LightAgent]) -> float:
    """From submission until the last agent has its order to launch."""
    for agent in agents:
        agent.released_at.clear()
    began = time.monotonic()
    job = client.submit(
        {"roles": {"worker": {"replicas": GANG, "command": "train", "resources": {"gpu": 1}}}}
    )
    wait_for(lambda: sum(len(agent.released_at) for agent in agents) == GANG)
    seconds = max(at for agent in agents for at in agent.released_at.values()) - began
    client.cancel(job["id"])
    client.wait(job["id"])
    return seconds


def api_seconds(client: Client, job: int, duration: float) -> list[float]:
    calls: list[Callable[[], object]] = [
        lambda: client.job(job),
        lambda: client.jobs(limit=20),
        lambda: client.submit({"suspend": True, "roles": {"worker": {"command": "train"}}}),
    ]
    seconds, deadline = [], time.monotonic() + duration
    while time.monotonic() < deadline:
        for call in calls:
            began = time.monotonic()
            call()
            seconds.append(time.monotonic() - began)
            time.sleep(0.1)
    return seconds


def measure(cluster: Any, agent_count: int, waiting: int, duration: float) -> dict[str, float]:
    client = cluster.client
    agents = start_crowd(agent_count, cluster.port, client.create_token("crowd", agent=True)["token"])
    # Their queue may hold nothing, so every cycle weighs them and none starts.
    client.create_queue("full", borrow_limit=0)
    worker = {"command": "train", "resources": {"gpu": 1}}
    array = client.submit({"queue": "full", "array": waiting, "roles": {"worker": worker}})["id"]
    wait_for(lambda: "queue full" in client.job(array + waiting)["reason"].lower())
    calls = api_seconds(client, array + 1, duration)
    gangs = [gang_seconds(client, agents) for _ in range(GANGS)]
    with psycopg.connect(cluster.database.url) as database:
        question = "SELECT count(*) FROM jobs_event WHERE kind IN ('node.unreachable', 'node.lost')"
        (lost,) = database.execute(question).fetchall()[0]
    parts = [psutil.Process(part.pid) for part in cluster.parts.values()]
    processes = [each for part in parts for each in (part, *part.children(recursive=True))]
    return {
        "nodes_falsely_lost": lost,
        "api_median_seconds": round(median(calls), 3),
        "api_p99_seconds": round(quantiles(calls, n=100)[-1], 3),
        "gang_of_1024_seconds": round(median(gangs), 2),
        "proportional_mb": round(sum(each.memory_full_info().pss for each in processes) / 1e6),
    }


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--waiting", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=45, help="for which the API is timed")
    parser.add_argument("--history", type=int, default=0, help="finished jobs to start with")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(sys.stderr),
        production(Path(folder), webs=1, durable=True) as cluster,
    ):
        if arguments.history:
            add_history(arguments.history, cluster.env)
        figures = measure(cluster.serve(), arguments.agents, arguments.waiting, arguments.seconds)
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
