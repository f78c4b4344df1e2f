"""What an agent can tell about a script that does not use muster_runtime."""

import pytest

from muster.protocol import Evidence
from tests.support.needs import framework_python
from tests.support.waiting import wait_until

FORWARDS = """
import signal, subprocess, sys
child = subprocess.Popen([sys.executable, sys.argv[1]])
signal.signal(signal.SIGTERM, lambda *_: child.terminate())
child.wait()
"""
POOL = "import multiprocessing\npool = multiprocessing.get_context('spawn').Pool(1)\n"
CATCHES = {
    "python own.py": True,
    "timeout 600 python own.py | tee out.log": True,
    "python forwards.py own.py": True,
    'python -c "$POOL$(cat own.py)"': True,
    "trap 'kill $!; wait' TERM; python own.py & wait": True,
    "python plain.py": False,
    "perl -e '$SIG{TERM} = sub {}; sleep 600' & python plain.py": False,
    "timeout 600 python plain.py": False,
    "python forwards.py plain.py": False,
    "trap 'echo tidy' TERM; python plain.py & wait": False,
    "bash -c \"trap 'echo tidy' EXIT; python plain.py; true\"": False,
    "trap 'echo too late' TERM; python own.py; true": False,
}


def marked_evidence(replica):
    """That of a look which began after the trainer was ready."""
    replica.await_log("ready")
    (replica.checkpoints / "marker").write_text("written")
    return wait_until(lambda: (seen := replica.evidence) and seen.wrote_checkpoint and seen, "a look")


def test_only_a_trainers_handler_counts_and_only_if_the_notice_can_reach_it(start):
    replicas = {command: start(command, {"forwards.py": FORWARDS}, POOL=POOL) for command in CATCHES}
    for replica in replicas.values():
        marked_evidence(replica)
    for command, replica in replicas.items():
        wait_until(lambda: replica.evidence.catches_notice == CATCHES[command], command)  # noqa: B023


def test_python_catches_sigint_whether_or_not_it_saves(start):
    assert not marked_evidence(start("python plain.py", notice="SIGINT")).catches_notice


@pytest.mark.parametrize(
    ("on_notice", "wrote_checkpoint", "saved"),
    [
        ("echo weights > last.pt", False, True),
        ("mkdir $MUSTER_CHECKPOINT_DIR/9; echo weights > $MUSTER_CHECKPOINT_DIR/9/model", True, True),
        ("echo goodbye > train.log; : > empty.pt", False, False),
    ],
)
def test_only_what_it_writes_after_its_notice_is_a_save(start, on_notice, wrote_checkpoint, saved):
    replica = start(f"trap 'sleep 0.1; {on_notice}; exit' TERM; echo early > early.pt; sleep 600 & wait")
    assert wait_until(lambda: replica.evidence, "a look") == Evidence()
    replica.stop()
    replica.await_exit()
    assert replica.evidence == Evidence(wrote_checkpoint=wrote_checkpoint, saved_on_notice=saved)


SPAWNING = """
import os, signal, time
import torch

def train(rank):
    notices = []
    if os.environ["HANDLER"]:
        signal.signal(signal.SIGTERM, lambda *_: notices.append(1))
    loader = torch.utils.data.DataLoader(range(10**6), num_workers=1, multiprocessing_context="fork")
    batches = iter(loader)
    next(batches)
    print("ready")
    while not notices:
        time.sleep(0.01)
    torch.save([next(batches) for _ in range(10)], "last.pt")

if __name__ == "__main__":
    torch.multiprocessing.spawn(train)
"""


@pytest.mark.thorough
@pytest.mark.parametrize("has_handler", [False, True])
def test_the_handlers_of_a_real_data_loaders_workers_are_not_the_trainers(start, has_handler):
    command = [str(framework_python("old")), "spawning.py"]
    replica = start(command, {"spawning.py": SPAWNING}, HANDLER="yes" if has_handler else "")
    assert marked_evidence(replica).catches_notice == has_handler
    replica.stop()
    assert not replica.await_exit().killed
    assert replica.evidence.saved_on_notice == (replica.work / "last.pt").exists() == has_handler
