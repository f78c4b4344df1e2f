"""One rank's failure reaches the others by name, and bad settings are refused with their cause."""

import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from muster_runtime import MusterError, PeerError, TerminationConfig, WorkerPreemptionHandler
from tests.runtime.harness import NOTICE_AT_5, exit_codes


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("moment", ["step 3", "after 3"])
def test_an_exception_reaches_the_other_ranks(job, culprit, moment):
    gang = job.start(3, handler={"checkpoint_every": 2}, ranks={culprit: {"at": {moment: "raise"}}})
    assert exit_codes(gang) == [1, 1, 1]
    message = f"ZeroDivisionError: bad luck at {moment}"
    assert gang[culprit].errors.splitlines()[-1] == message
    assert gang[1].errors.splitlines()[-1].endswith(f"PeerError: rank {culprit} failed: {message}")
    assert [process.report()["error"] for process in gang] == [{"rank": culprit, "message": message}] * 3
    assert job.committed_steps() == [2]


def test_a_failed_restore_stops_every_rank_before_its_first_step(job):
    assert exit_codes(job.start(2, **NOTICE_AT_5)) == [42, 42]
    gang = job.start(2, ranks={1: {"at": {"restore": "raise"}}})
    assert exit_codes(gang) == [1, 1]
    assert "rank 1 failed: ZeroDivisionError: bad luck at restore" in gang[0].errors
    assert gang[0].events("ready") == []


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_killed_rank_is_blamed_rather_than_the_survivors_that_noticed(job, culprit):
    gang = job.start(3, ranks={culprit: {"at": {"step 3": "die"}}})
    survivors = [process for process in gang if process.wait() == 1]
    assert [process.report()["error"]["rank"] for process in survivors] == [culprit] * 2


def test_a_rank_stuck_in_its_step_still_logs_who_failed(job):
    gang = job.start(2, coupled=False, ranks={0: {"at": {"step 1": "wait"}}, 1: {"at": {"step 9": "raise"}}})
    assert gang[0].await_report("error")["rank"] == 1
    gang[0].proceed()
    assert gang[0].wait() == 1
    assert "Rank 0 must stop: rank 1 failed" in gang[0].errors


def test_ranks_that_never_come_are_named(job):
    late = {"at": {"import": "wait"}}
    gang = job.start(3, handler={"startup_timeout": 0.2}, ranks={1: late, 2: late})
    assert gang[0].wait() == 1
    assert "2 of 3 ranks never came: 1, 2" in gang[0].errors
    gang[1].proceed()
    assert gang[1].wait() == 1
    assert "rank 0 could not be reached" in gang[1].errors


def test_ranks_with_different_settings_are_refused_at_the_start(job):
    gang = job.start(2, ranks={1: {"handler": {"checkpoint_every": 5}}})
    assert exit_codes(gang) == [1, 1]
    assert all("not running the same loop" in process.errors for process in gang)


def test_a_peer_error_survives_being_passed_between_processes():
    assert str(pickle.loads(pickle.dumps(PeerError(3, "oops")))) == "rank 3 failed: oops"


def build(tmp_path, **arguments):
    return WorkerPreemptionHandler(**{"save": id, "restore": id, "checkpoint_dir": tmp_path, **arguments})


def test_a_lone_process_may_catch_its_own_error_and_carry_on(tmp_path):
    with build(tmp_path) as handler:
        with pytest.raises(ZeroDivisionError):
            handler.run(divmod, 1, 0)
        assert handler.total_runs == 0
        assert handler.run(dict, train_step="a keyword of the step's own") == {
            "train_step": "a keyword of the step's own"
        }
        assert handler.total_runs == 1


def test_running_out_of_data_is_not_a_failure(job):
    script = """
from muster_runtime import WorkerPreemptionHandler
with WorkerPreemptionHandler(save=id, restore=id) as handler:
    batches = iter(range(3))
    try:
        while True:
            handler.run(next, batches)
    except StopIteration:
        pass
"""
    assert exit_codes([job.python(script, env) for env in job.new_attempt(2)]) == [0, 0]
    assert job.committed_steps() == [3]


def test_closing_gives_the_signal_back_and_refuses_more_steps(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    handler = build(tmp_path, total_steps=1)
    handler.run(int)
    with pytest.raises(MusterError, match="has finished training, at step 1"):
        handler.run(int)
    handler.close()
    assert signal.getsignal(signal.SIGTERM) == before
    with pytest.raises(MusterError, match="is closed"):
        handler.run(int)


def test_only_the_main_thread_may_build_a_handler(tmp_path):
    with ThreadPoolExecutor() as pool, pytest.raises(MusterError, match="main thread"):
        pool.submit(build, tmp_path).result()


@pytest.mark.parametrize(
    ("arguments", "environment", "complaint"),
    [
        ({"save": None}, {}, "save= and restore="),
        ({"cluster_resolver": print}, {}, "pass save= and restore= by name"),
        ({"save": None, "restore": None, "checkpoint": "model.pt"}, {}, "tf.train.Checkpoint"),
        ({"checkpoint_dir": None}, {}, "pass checkpoint_dir"),
        ({"checkpoint_dir": "gs://bucket/run"}, {}, "is a URL"),
        ({"checkpoint_dir": "/dev/null/run"}, {}, "cannot use the checkpoint directory"),
        ({"checkpoint_every": 0}, {}, "checkpoint_every"),
        ({"checkpoint_every": 2.5}, {}, "checkpoint_every"),
        ({"checkpoint_every": timedelta()}, {}, "checkpoint_every"),
        ({"total_steps": 1e6}, {}, "total_steps"),
        ({"keep": 0}, {}, "keep"),
        ({"rank": 2, "world_size": 2}, {}, "0 <= rank < world_size"),
        ({"termination_config": {"restart_code": 1}}, {}, "TerminationConfig"),
        ({}, {"WORLD_SIZE": "2"}, "RANK and WORLD_SIZE must both be given"),
        ({}, {"RANK": "first", "WORLD_SIZE": "2"}, "RANK must be a number, not 'first'"),
        ({}, {"RANK": "1", "WORLD_SIZE": "2"}, "set MASTER_ADDR"),
        ({}, {"MUSTER_AGREEMENT": "nowhere"}, "MUSTER_AGREEMENT: 'nowhere' is not a host:port"),
        ({}, {"MUSTER_SIGNAL": "SIGKILL"}, "MUSTER_SIGNAL"),
    ],
)
def test_bad_settings_are_refused_with_their_cause(tmp_path, monkeypatch, arguments, environment, complaint):
    before = signal.getsignal(signal.SIGTERM)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises((TypeError, ValueError, MusterError), match=complaint):
        build(tmp_path, **arguments)
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("termination_watcher_function", True),
        ("restart_code", 256),
        ("time_till_termination", -1),
        ("time_till_termination", "30s"),
        ("time_till_termination", float("nan")),
    ],
)
def test_a_bad_termination_config_names_the_field(field, value):
    with pytest.raises((TypeError, ValueError), match=field):
        TerminationConfig(**{field: value})
