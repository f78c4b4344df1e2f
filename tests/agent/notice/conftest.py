import os

import pytest

from muster.agent.drivers.process.spawner import Spawner
from tests.support.replicas import Kept, Supervised

# Each trains until its notice, and saves only once the test has had its chance to see what else happens.
ATTACHED = """
import os, time
from muster_runtime import WorkerPreemptionHandler

def save(folder):
    print("saving")
    while os.path.exists("hold"):
        time.sleep(0.01)
    time.sleep(0.2)
    print("." * int(os.environ.get("NOISE", 0)))
    print("saved")

handler = WorkerPreemptionHandler(save=save, restore=print)
handler.run(time.sleep, 0)
print("ready")
while True:
    handler.run(time.sleep, 0.01)
"""
OWN_HANDLER = """
import os, signal, time
notices = []
signal.signal(signal.Signals[os.environ["MUSTER_SIGNAL"]], lambda *_: notices.append(1))
print("ready")
while not notices:
    time.sleep(0.01)
time.sleep(float(os.environ.get('SAVE_SECONDS', 0.4)))  # during which a second signal would be counted
open("last.pt", "w").write("weights")
print("saved" if len(notices) == 1 else "told twice")
"""
TRAINERS = {
    "attached.py": ATTACHED,
    "own.py": OWN_HANDLER,
    "plain.py": "import time\nprint('ready')\ntime.sleep(600)",
}


@pytest.fixture(scope="session")
def spawner():
    spawner = Spawner({"PATH": os.defpath})
    yield spawner
    spawner.close()


def _starter(kind, tmp_path, spawner):
    replicas = []

    def start(command, files=None, **options):
        replicas.append(kind(tmp_path / str(len(replicas)), TRAINERS | (files or {}), **options))
        replicas[-1].start(["sh", "-c", command] if isinstance(command, str) else command, spawner)
        return replicas[-1]

    yield start
    for replica in replicas:
        print(replica.log[-3000:])
        replica.close()


@pytest.fixture(params=[Supervised, Kept], ids=["supervisor", "keeper"])
def start(request, tmp_path, spawner):
    """Hosts and containers must agree, so each test runs under both."""
    yield from _starter(request.param, tmp_path, spawner)


@pytest.fixture
def supervise(tmp_path, spawner):
    yield from _starter(Supervised, tmp_path, spawner)
