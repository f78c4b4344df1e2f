"""Real PostgreSQL and Redis servers on loopback, for the length of a test."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.needs import program
from tests.support.waiting import wait_until


@contextmanager
def held_port():
    """Held as the agent holds one: a server can bind over it, and nobody else is given it."""
    with socket.socket() as hold:
        hold.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        hold.bind(("127.0.0.1", 0))
        yield hold.getsockname()[1]


@contextmanager
def _running(command, **options):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(2)
            process.wait(60)


def _postgres_programs():
    candidates = [
        *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True),
        shutil.which("initdb"),
    ]
    return (
        Path(candidates[0]).resolve().parent
        if candidates[0]
        else pytest.skip("needs PostgreSQL's server programs")
    )


@contextmanager
def postgres():
    """Yields a DATABASE_URL."""
    programs = _postgres_programs()
    with tempfile.TemporaryDirectory() as folder, held_port() as port:
        options = {"cwd": folder}
        if os.geteuid() == 0:  # which PostgreSQL refuses to run as
            options["user"] = "nobody"
            shutil.chown(folder, "nobody")
        initdb = [programs / "initdb", "-D", "data", "-U", "muster", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(initdb, check=True, capture_output=True, env={"LC_ALL": "C"}, **options)
        server = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        with _running(server, stderr=subprocess.DEVNULL, **options):
            ready = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
            wait_until(lambda: subprocess.call(ready) == 0, "PostgreSQL")
            yield f"postgres://muster@127.0.0.1:{port}/postgres"


@contextmanager
def redis():
    """Yields a REDIS_URL."""
    with (
        held_port() as port,
        _running([program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]),
    ):
        wait_until(lambda: is_listening(port), "Redis")
        yield f"redis://127.0.0.1:{port}/0"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
