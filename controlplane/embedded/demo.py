"""The job that `muster up --demo` starts with."""

import sys

from django.conf import settings

from muster.client import Client
from muster.workdir import select

MOST_WORKERS = 4


def submit_demo(client: Client) -> int:
    """Data-parallel NumPy training with a worker on each node, sent through the API like anyone's job."""
    nodes = [node for node in client.nodes() if node["status"] == "ready"][:MOST_WORKERS]
    gpus = min((node["capacity"]["gpu"] for node in nodes), default=0)
    spec = {
        "name": "demo",
        "checkpoints": True,
        "wait_for_nodes": True,
        "code": client.upload(select(settings.ASSETS / "examples" / "numpy")),
        "roles": {
            "worker": {
                "replicas": max(len(nodes), 1),
                "command": [sys.executable, "train.py"],
                "resources": {"gpu": gpus},
            }
        },
    }
    return int(client.submit(spec)["id"])
