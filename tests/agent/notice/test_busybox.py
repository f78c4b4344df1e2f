"""The keeper under the shell of Alpine's and BusyBox's images, whose waits a child's exit can interrupt."""

from pathlib import Path

from tests.support.needs import program
from tests.support.replicas import Kept

# The keeper stops looking for evidence a second or so after the runtime has attached.
HEARS_FROM_ITS_CLOUD = """
import time
from muster_runtime import TerminationConfig, WorkerPreemptionHandler
due = time.monotonic() + 3
config = TerminationConfig(lambda: time.monotonic() > due)
handler = WorkerPreemptionHandler(save=id, restore=id, termination_config=config)
while True:
    handler.run(time.sleep, 0.01)
"""


def test_a_trainer_that_has_had_no_signal_stops_the_script_around_it(tmp_path):
    (shell := tmp_path / "sh").symlink_to(program("busybox"))
    for script in Path(Kept.KEEPER[1]).parent.glob("*.sh"):
        (tmp_path / script.name).write_text(script.read_text().replace("/bin/sh", str(shell)))
    replica = Kept(tmp_path / "replica", {"train.py": HEARS_FROM_ITS_CLOUD})
    replica.KEEPER = (str(shell), str(tmp_path / "keeper.sh"))
    try:
        replica.start(["sh", "-c", "python train.py; echo went on"], None)
        assert replica.await_exit().cut_short
    finally:
        replica.close()
    assert "exits to restart" in replica.log and "went on" not in replica.log
