"""A `muster up` of the benchmark's own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import psutil

from muster.client import Client


class Local:
    def __init__(self, home: Path, pid: int) -> None:
        self.home, self.pid = home, pid
        self.client = self.connect()

    def connect(self) -> Client:
        return Client(**json.loads((self.home / "client.json").read_text()))

    def processes(self) -> list[psutil.Process]:
        server = psutil.Process(self.pid)
        return [server, *server.children(recursive=True)]

    def resident_mb(self) -> int:
        return round(sum(process.memory_info().rss for process in self.processes()) / 1e6)


def add_history(finished: int, env: Mapping[str, str]) -> None:
    """Fills the database that `env` names."""
    script = f"from benchmarks.history import History; History().fill_past({finished})"
    for arguments in (["migrate", "--verbosity", "0"], ["shell", "--no-imports", "--command", script]):
        subprocess.run([sys.executable, "-m", "controlplane.manage", *arguments], env=env, check=True)


@contextmanager
def local_muster(*flags: str, history: int = 0) -> Iterator[Local]:
    with tempfile.TemporaryDirectory() as home:
        if history:
            add_history(history, os.environ | {"MUSTER_HOME": home})
        command = [sys.executable, "-m", "muster", "up", "--home", home, "--port", "0", *flags]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
            try:
                while not Path(home, "client.json").exists():
                    if server.poll() is not None:
                        sys.exit("muster up did not start")
                    time.sleep(0.05)
                yield Local(Path(home), server.pid)
            finally:
                server.terminate()
