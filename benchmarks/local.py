"""A `muster up` of the benchmark's own."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from muster.client import Client


@contextmanager
def local_muster(*flags: str) -> Iterator[tuple[Client, int]]:
    """Yields a client, and the server's process id."""
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-m", "muster", "up", "--home", home, "--port", "0", *flags]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
            try:
                while not (ready := Path(home, "client.json")).exists():
                    if server.poll() is not None:
                        sys.exit("muster up did not start")
                    time.sleep(0.05)
                with Client(**json.loads(ready.read_text())) as client:
                    yield client, server.pid
            finally:
                server.terminate()
