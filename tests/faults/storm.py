"""Breaks real processes at random, from a seed, under a steady flow of jobs."""

import os
import random
import signal
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress

import psycopg
import pytest
from redis import Redis

from muster.errors import UnreachableError
from tests.faults.link import Link
from tests.faults.workload import Workload
from tests.support.cluster import Cluster
from tests.support.production import production

AGENTS = ("east", "west")
# Faults come in bursts, so that one strikes while Muster recovers from another.
BURST = 5
SKEW = "import time\nreal = time.time\ntime.time = lambda: real() + {}\n"


class Storm:
    """Each fault is a context: it is mended when the block ends."""

    def __init__(self, cluster, seed):
        self.cluster, self.chance = cluster, random.Random(seed)
        self.links = {name: Link(int(cluster.client.url.rpartition(":")[2])) for name in AGENTS}
        flags = ["--gpus", 2, "--shared", cluster.folder / "store"]
        self.agents = {name: cluster.agent(name, *flags, url=link.url) for name, link in self.links.items()}
        self.workload = Workload(cluster, seed)

    @contextmanager
    def kill_agent(self, **variables):
        name = self.chance.choice(AGENTS)
        _kill(self.agents[name])
        yield
        self.agents[name] = self.cluster.start(name, self.agents[name].args, env=self.cluster.env | variables)

    def skew_clock(self):
        """Through the module path, which the agent's supervisors inherit."""
        seconds = self.chance.randint(-86400, 86400)
        folder = self.cluster.folder / f"skew{seconds}"
        folder.mkdir(exist_ok=True)
        (folder / "sitecustomize.py").write_text(SKEW.format(seconds))
        return self.kill_agent(PYTHONPATH=f"{folder}:{self.cluster.env['PYTHONPATH']}")

    @contextmanager
    def cut_off_agent(self, *, declare_lost=False):
        name = self.chance.choice(AGENTS)
        self.links[name].cut()
        if declare_lost:
            self.workload.declared_lost.add(name)
            with suppress(UnreachableError):
                self.cluster.client.declare_lost(name)
        yield
        self.links[name].mend()

    def lose_agent(self):
        return self.cut_off_agent(declare_lost=True)

    @contextmanager
    def fill_log_disk(self):
        filler = self.cluster.home / "logs" / "filler"
        with suppress(OSError), filler.open("wb", buffering=0) as file:
            for _ in range(1 << 10):
                file.write(bytes(1 << 20))
        yield
        filler.unlink()

    COMMON = (kill_agent, skew_clock, cut_off_agent, lose_agent, fill_log_disk)


class EmbeddedStorm(Storm):
    @contextmanager
    def kill_server(self):
        cluster = self.cluster
        _kill(cluster.server)
        yield
        port = cluster.client.url.rpartition(":")[2]
        cluster.server = cluster.start("up", [*cluster.server.args, "--port", port])

    @contextmanager
    def freeze_server(self):
        os.killpg(self.cluster.server.pid, signal.SIGSTOP)
        yield
        os.killpg(self.cluster.server.pid, signal.SIGCONT)

    FAULTS = (*Storm.COMMON, kill_server, freeze_server)


class ProductionStorm(Storm):
    @contextmanager
    def _killed(self, name):
        _kill(self.cluster.parts[name])
        yield
        self.cluster.start_part(name)

    def kill_web(self):
        return self._killed("web")

    def kill_worker(self):
        return self._killed(f"worker-{self.chance.randrange(2)}")

    def kill_beat(self):
        return self._killed("beat")

    @contextmanager
    def freeze_worker(self):
        """In the middle of a cycle, if one comes soon. The other worker must then carry on alone."""
        workers = [self.cluster.parts[f"worker-{number}"].pid for number in range(2)]
        self.chance.shuffle(workers)
        deadline = time.monotonic() + 2
        with suppress(psycopg.Error), psycopg.connect(self.cluster.database.url, autocommit=True) as database:
            question = "SELECT cycle_leased_until > now() FROM scheduler_control"
            while not database.execute(question).fetchone()[0] and time.monotonic() < deadline:
                time.sleep(0.005)
        os.killpg(workers[0], signal.SIGSTOP)
        try:
            yield
            self.workload.await_flow()
        finally:
            os.killpg(workers[0], signal.SIGCONT)

    @contextmanager
    def restart_redis(self):
        self.cluster.broker.stop(signal.SIGKILL)
        yield
        self.cluster.broker.start()

    @contextmanager
    def flush_redis(self):
        with Redis.from_url(self.cluster.broker.url) as client:
            client.flushall()
        yield

    @contextmanager
    def restart_postgresql(self):
        self.cluster.database.stop(signal.SIGQUIT)  # with no checkpoint, as in a crash
        yield
        self.cluster.database.start()

    FAULTS = (
        *Storm.COMMON,
        kill_web,
        kill_worker,
        kill_beat,
        freeze_worker,
        restart_redis,
        flush_redis,
        restart_postgresql,
    )


def weather(mode, folder, *, faults=None, seed=0):
    """By default it has each kind of fault once. Returns the audit's problems, and what it counted."""
    with ExitStack() as stack:
        stack.enter_context(_small_disk(folder / "home" / "logs"))
        if mode == "embedded":
            storm = EmbeddedStorm(
                stack.enter_context(Cluster(folder)).up("--gpus", 2, "--shared", folder / "store"), seed
            )
        else:
            storm = ProductionStorm(stack.enter_context(production(folder, webs=1, workers=2)).serve(), seed)
        for link in storm.links.values():
            stack.callback(link.close)
        struck, deck = Counter(), []
        for number in range(faults or len(storm.FAULTS)):
            if number % BURST == 0:
                storm.workload.await_flow()
            deck = deck or storm.chance.sample(storm.FAULTS, len(storm.FAULTS))
            struck[(fault := deck.pop()).__name__] += 1
            with fault(storm):
                time.sleep(storm.chance.random())
        storm.workload.finish()
        problems, outcomes = storm.workload.audit()
        return problems, {"faults": struck, "jobs": len(storm.workload.acknowledged), "attempts": outcomes}


@contextmanager
def _small_disk(folder):
    folder.mkdir(parents=True)
    mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder]
    if os.geteuid() or subprocess.run(mount, check=False).returncode:
        pytest.skip("needs root, to mount a small disk")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def _kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
