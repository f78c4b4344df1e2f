"""Scripts that claim `checkpoints`, whether or not they keep the promise, on real agents."""

import sys

import pytest

from tests.support.hosts import Hosts
from tests.support.waiting import wait_until

NEVER_SAVES = """
import itertools, os, time
print("began with", os.environ["WORLD_SIZE"], flush=True)
for step in itertools.count():
    time.sleep(0.2)
"""


@pytest.fixture(scope="module")
def _hosts(tmp_path_factory):
    # With no minimum running time, only a lack of trust keeps a job from being shared at once.
    with Hosts(tmp_path_factory.mktemp("trust"), MUSTER_MIN_RUN="0s", MUSTER_RESTART_COST="0s") as hosts:
        yield hosts.join(2, "--gpus", 2)


@pytest.fixture
def hosts(_hosts):
    yield _hosts
    _hosts.cancel_everything()


def run(hosts, folder, script, *flags):
    (folder / "train.py").write_text(script)
    command = ["--gpus", 1, "--framework", "pytorch", *flags, "--", sys.executable, "train.py"]
    started = hosts.cli("run", "-d", *command, cwd=folder)
    assert started.returncode == 0, started.stderr
    return int(started.stdout)


def is_kept_waiting(hosts, job):
    reason = hosts.client.job(job)["reason"]
    assert "is held" not in reason
    return reason.startswith("Needs 1")


def test_a_script_that_never_saves_is_left_alone_by_its_equals_and_flagged(hosts, tmp_path):
    job = run(hosts, tmp_path, NEVER_SAVES, "-n", "2:8")
    hosts.await_log(job, "began with 4", 4)
    equal = hosts.submit("true", gpu=1)
    wait_until(lambda: is_kept_waiting(hosts, equal), "the newcomer to be refused")
    assert (hosts.client.job(job)["state"], hosts.outcomes(job)) == ("running", [None])
    status = hosts.cli("status", job).stdout
    assert "Warning: It has `checkpoints`, but has shown no sign yet that it saves." in status

    hosts.client.set_priority(equal, 1)
    hosts.await_state(equal, "succeeded")
    hosts.await_log(job, "began with 3", 3)
    assert "Warning: Attempt 1 was stopped, and lost work" in hosts.cli("status", job).stdout
    large = hosts.submit("true", gpu=2)
    wait_until(lambda: is_kept_waiting(hosts, large), "the second newcomer to be refused")
    assert hosts.outcomes(job) == ["resized", None]
