"""Saves that fail, that finish later, and checkpoints that will not restore."""

import errno
import json
from datetime import timedelta

import pytest

from muster_runtime import latest_checkpoint
from muster_runtime.agreement.timing import NEVER, routine_interval
from muster_runtime.checkpoints.trial import may_be_the_checkpoints_fault
from tests.runtime.harness import exit_codes, expected_weight
from tests.support.waiting import wait_until

EVERY_5 = {"handler": {"checkpoint_every": 5}}
PRELUDE = """
import errno, json, os, signal, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from muster_runtime import WorkerPreemptionHandler
def say(event, step): print(json.dumps({"event": event, "step": step}), flush=True)
"""


def ranks(job, size, code):
    return [job.python(PRELUDE + code, env) for env in job.new_attempt(size)]


@pytest.mark.parametrize(
    ("every", "save_seconds", "first", "interval"),
    [
        (None, None, True, 20),
        (None, 0.1, False, 60),
        (None, 30, False, 1500),
        (None, 30, True, 1500),
        (timedelta(minutes=5), 30, False, 300),
        (100, 1, False, NEVER),
        ("never", 1, True, NEVER),
    ],
)
def test_routine_saves_come_early_and_then_cost_two_percent_at_most(every, save_seconds, first, interval):
    assert routine_interval(every, save_seconds, first=first) == interval


def test_a_script_that_asks_for_nothing_gets_routine_checkpoints(job):
    code = """
import muster_runtime.agreement.timing as timing
timing.FIRST_SAVE_SECONDS = timing.LEAST_INTERVAL_SECONDS = 0.01
handler = WorkerPreemptionHandler(save=lambda _: say("saved", handler.total_runs), restore=id)
while True:
    handler.run(time.sleep, 0.001)
"""
    gang = ranks(job, 2, code)
    assert gang[0].await_event("saved", 2) == gang[1].await_event("saved", 2)


def test_a_rank_that_has_run_out_of_data_does_not_hang_the_others_in_a_routine_save(job):
    code = """
import muster_runtime.agreement.coordinator as coordinator, muster_runtime.agreement.timing as timing
timing.FIRST_SAVE_SECONDS = coordinator.STRAGGLER_SECONDS = 0.05
handler = WorkerPreemptionHandler(save=id, restore=id)
for _ in range(300 if handler.rank == 0 else 0):
    handler.run(time.sleep, 0.001)
say("trained", handler.total_runs)
sys.stdin.readline()
"""
    gang = ranks(job, 2, code)
    assert gang[0].await_event("trained")["step"] == 300
    assert "not every rank came to it" in gang[0].errors


def test_a_notice_cuts_an_evaluation_short_though_a_routine_save_is_waiting_for_its_end(job):
    code = """
import muster_runtime.agreement.timing as timing
timing.LEAST_INTERVAL_SECONDS, timing.SAVING_SHARE = 0.01, 1000
handler = WorkerPreemptionHandler(save=id, restore=id)
handler.run(int)
handler.checkpoint()
while handler._gang._member._target is None:
    handler.exit_if_noticed()
signal.raise_signal(signal.SIGTERM)
while True:
    handler.exit_if_noticed()
"""
    assert exit_codes(ranks(job, 2, code)) == [42, 42]


@pytest.mark.parametrize("back", ["mount.rename(root)", "root.mkdir()"], ids=["a mount", "deleted"])
def test_training_goes_on_while_the_store_is_away_and_saves_once_it_is_back(job, back):
    code = f"""
root = Path(os.environ["MUSTER_CHECKPOINT_DIR"])
handler = WorkerPreemptionHandler(save=id, restore=id, checkpoint_every=1)
mount = root.rename(root.with_name("away"))
handler.run(int)
{back}
handler.run(int)
"""
    assert (exit_codes(ranks(job, 1, code)), job.committed_steps()) == ([0], [2])


def test_a_run_waits_to_start_while_the_store_is_full(job):
    code = """
import muster_runtime.runs.records as records
write, refusals = records.write_json, [OSError(errno.ENOSPC, "full")]
def write_once_there_is_room(*arguments):
    if refusals:
        raise refusals.pop()
    write(*arguments)
records.write_json = write_once_there_is_room
WorkerPreemptionHandler(save=id, restore=id, total_steps=1).run(int)
"""
    assert (exit_codes(ranks(job, 2, code)), job.committed_steps()) == ([0, 0], [1])


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_failed_routine_save_is_shown_and_training_goes_on(job, culprit):
    failing = {culprit: {"at": {"save 10": "raise", "step 12": "wait"}}}
    gang = job.start(2, coupled=False, steps=16, ranks=failing, **EVERY_5)
    assert "bad luck at save 10" in gang[1 - culprit].await_report("save_error")
    gang[culprit].proceed()
    assert exit_codes(gang) == [0, 0]
    assert {5, 15} <= set(job.committed_steps()) and 10 not in job.committed_steps()
    assert not list(job.checkpoints.glob("step-000000010-*"))
    assert gang[0].report()["save_error"] is None


def test_a_save_on_notice_waits_for_a_full_store(job):
    full = job.home / "full"
    full.touch()
    code = f"""
def save(folder):
    if os.environ["MUSTER_RANK"] == "1" and Path("{full}").exists():
        say("refused", 0)
        raise RuntimeError("the library's own words") from OSError(errno.ENOSPC, "full")
handler = WorkerPreemptionHandler(save=save, restore=id)
handler.run(signal.raise_signal, signal.SIGTERM)
while True:
    handler.run(int)
"""
    gang = ranks(job, 2, code)
    gang[1].await_event("refused", 4)
    assert gang[0].report()["phase"] == "saving"
    full.unlink()
    assert exit_codes(gang) == [42, 42]
    assert len(job.committed_steps()) == 1


def test_a_last_save_that_keeps_failing_fails_the_gang_with_its_own_error(job):
    gang = job.start(2, coupled=False, steps=3, finish=True, ranks={1: {"at": {"save 3": "raise"}}})
    assert exit_codes(gang) == [1, 1]
    assert gang[1].errors.splitlines()[-1] == "ZeroDivisionError: bad luck at save 3"
    assert gang[0].errors.splitlines()[-1].endswith("rank 1 failed: ZeroDivisionError: bad luck at save 3")
    assert gang[0].steps("saved") == [3, 3, 3]


def test_ranks_left_waiting_in_a_failed_saves_collective_are_restarted(job):
    code = """
import muster_runtime.agreement.coordinator as coordinator
coordinator.STRAGGLER_SECONDS = 0.1
save = lambda _: 1 / 0 if os.environ["MUSTER_RANK"] == "0" else sys.stdin.readline()
WorkerPreemptionHandler(save=save, restore=id, checkpoint_every=1).run(int)
"""
    gang = ranks(job, 2, code)
    assert gang[0].wait() == 42
    assert "left others waiting" in gang[1].await_report("restart_reason")


@pytest.mark.parametrize(
    "start",
    ["ThreadPoolExecutor().submit(write, folder)", "threading.Thread(target=write, args=[folder]).start()"],
    ids=["a future", "a bare thread"],
)
def test_training_goes_on_during_a_save_that_counts_only_once_it_is_done(job, start):
    code = f"""
def write(folder):
    (folder / "begun").touch()
    sys.stdin.readline()
    (folder / "weights").write_text("whole")
save = lambda folder: {start} if os.environ["MUSTER_RANK"] == "1" else None
import muster_runtime.saving
muster_runtime.saving.IDLE_THREAD_SECONDS = 600
handler = WorkerPreemptionHandler(save=save, restore=id, checkpoint_every=2)
for _ in range(3):
    handler.run(int)
say("trained", handler.total_runs)
"""
    gang = ranks(job, 2, code)
    assert [process.await_event("trained")["step"] for process in gang] == [3, 3]
    assert job.committed_steps() == []
    gang[1].proceed()
    assert exit_codes(gang) == [0, 0]
    assert json.loads(next(job.checkpoints.glob("step-*.json")).read_text())["files"]["weights"] == 5
    assert gang[0].report()["saved_step"] == 2


def test_a_notice_during_a_background_save_still_saves_the_latest_step(job):
    code = """
pool = ThreadPoolExecutor()
save = lambda _: pool.submit(sys.stdin.readline)
handler = WorkerPreemptionHandler(save=save, restore=id, checkpoint_every=2)
handler.run(int), handler.run(int)
handler.run(signal.raise_signal, signal.SIGTERM)
"""
    (process,) = ranks(job, 1, code)
    process.await_report("notice")
    process.proceed()
    wait_until(lambda: job.committed_steps() == [2], "the routine save")
    assert process.running
    process.proceed()
    assert (process.wait(), job.committed_steps()) == (42, [2, 3])


def test_a_future_that_fails_commits_nothing(job):
    code = """
save = lambda _: ThreadPoolExecutor().submit(divmod, 1, handler.total_runs - 2)
handler = WorkerPreemptionHandler(save=save, restore=id, checkpoint_every=2, total_steps=4)
for _ in range(4):
    handler.run(int)
"""
    assert exit_codes(ranks(job, 1, code)) == [0]
    assert 2 not in job.committed_steps() and 4 in job.committed_steps()


def saved_thrice(job):
    assert -9 in exit_codes(job.start(2, at={"step 17": "die"}, **EVERY_5))
    return {int(path.name.split("-")[1]): path for path in job.checkpoints.glob("step-*") if path.is_dir()}


def test_a_checkpoint_with_changed_bytes_is_passed_over_by_all_ranks_and_kept(job):
    shard = saved_thrice(job)[15] / "shard-1"
    shard.write_bytes(bytes(shard.stat().st_size))
    gang = job.start(3, steps=40, **EVERY_5)
    assert exit_codes(gang) == [0, 0, 0]
    assert [process.steps("ready") for process in gang] == [[10]] * 3
    assert gang[2].await_event("done")["weight"] == expected_weight(40)
    assert job.committed_steps() == [15, 30, 35, 40]
    assert shard.exists()


def until_it_ends(job, refusing):
    """Starts attempts as Muster would. `refusing` gives the steps that rank 1 cannot restore in each."""
    for attempt in range(12):
        at = {f"restore {step}": "raise" for step in refusing(attempt)}
        gang = job.start(2, steps=20, ranks={1: {"at": at}}, **EVERY_5)
        if exit_codes(gang) != [42, 42]:
            return attempt, gang
        assert all(process.report()["restart_reason"] for process in gang)
    pytest.fail("it restarts for ever")


@pytest.mark.parametrize(("bad", "good"), [([15], 10), ([15, 10], 5)])
def test_one_that_will_not_restore_while_an_older_one_does_is_passed_over_and_kept(job, bad, good):
    folders = saved_thrice(job)
    _, gang = until_it_ends(job, lambda _: bad)
    assert [process.steps("ready") for process in gang] == [[good]] * 2
    assert gang[0].await_event("done")["weight"] == expected_weight(20)
    assert all(folders[step].exists() for step in bad)
    assert latest_checkpoint(job.checkpoints).step == 20


def test_a_passing_fault_in_a_restore_rolls_nothing_back(job):
    saved_thrice(job)
    _, gang = until_it_ends(job, lambda attempt: [15] if attempt == 0 else [])
    assert gang[0].steps("ready") == [15]
    assert not list(job.checkpoints.glob(".passed-over-*"))


def test_a_script_that_can_restore_nothing_fails_and_condemns_no_checkpoint(job):
    saved_thrice(job)
    _, gang = until_it_ends(job, lambda _: [5, 10, 15])
    assert exit_codes(gang) == [1, 1]
    assert until_it_ends(job, lambda _: [])[1][0].steps("ready") == [15]


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ESTALE, "Stale file handle"),
        OSError(errno.EIO, "Input/output error"),
        MemoryError(),
        RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"),
        RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer"),
    ],
)
def test_a_hosts_or_a_stores_fault_is_never_put_down_to_the_checkpoint(error):
    wrapped = ValueError("cannot load")
    assert may_be_the_checkpoints_fault(wrapped)
    wrapped.__cause__ = error
    assert not may_be_the_checkpoints_fault(wrapped)
