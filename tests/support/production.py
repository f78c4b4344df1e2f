"""Muster as separate processes, on PostgreSQL and Redis."""

import sys
from contextlib import contextmanager

from tests.support.cluster import Cluster
from tests.support.services import held_port, is_listening, postgres, redis
from tests.support.waiting import wait_until


class Production(Cluster):
    def __init__(self, folder, database, broker, port, webs, workers):
        super().__init__(folder, DATABASE_URL=database.url, REDIS_URL=broker.url)
        self.database, self.broker, self.port = database, broker, port
        web = [
            "uvicorn",
            "controlplane.asgi:application",
            "--port",
            port,
            "--workers",
            webs,
            "--no-access-log",
        ]
        celery = ["celery", "-A", "controlplane"]
        self.commands = {
            "web": [*web, "--timeout-keep-alive", 30],
            "beat": [*celery, "beat"],
            **{
                f"worker-{n}": [*celery, "worker", "--concurrency", 2, "-n", f"worker-{n}"]
                for n in range(workers)
            },
        }
        self.parts = {}

    def start_part(self, name):
        self.parts[name] = self.start(name, [sys.executable, "-m", *self.commands[name]])

    def serve(self, token=None):
        setup = self.cli("manage", "setup")
        assert setup.returncode == 0, setup.stderr
        for name in self.commands:
            self.start_part(name)
        wait_until(lambda: is_listening(self.port), "the web server")
        self.connect(f"http://127.0.0.1:{self.port}", token or setup.stdout.strip())
        self.env |= {"MUSTER_URL": self.client.url, "MUSTER_TOKEN": self.token}
        return self


@contextmanager
def production(folder, *, webs=2, workers=1, durable=False):
    """Its database is empty, and nothing of Muster runs, until `serve`."""
    with (
        postgres(durable=durable) as database,
        redis() as broker,
        held_port() as port,
        Production(folder, database, broker, port, webs, workers) as cluster,
    ):
        yield cluster
