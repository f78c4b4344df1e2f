"""How ranks find each other: under Muster, under another launcher, and alone."""

import socket
import sys

from muster_runtime.environment import split_address
from tests.runtime.harness import NOTICE_AT_5, exit_codes, expected_weight, saved_step
from tests.support.waiting import wait_until


def outside_muster(job, size, **options):
    environments = [
        {"RANK": str(rank), "WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1"} for rank in range(size)
    ]
    return job.start(
        size, environments=environments, handler={"checkpoint_dir": str(job.checkpoints)}, **options
    )


def test_rank_world_size_and_master_addr_are_enough(job):
    assert exit_codes(outside_muster(job, 3, ranks={2: NOTICE_AT_5})) == [42] * 3
    gang = outside_muster(job, 2, steps=10)
    assert gang[1].await_event("done")["weight"] == expected_weight(10)
    assert gang[1].steps("ready")[0] in (5, 6)


def test_the_address_of_a_run_that_was_killed_is_passed_over(job):
    host, absent = outside_muster(job, 2, ranks={1: {"at": {"import": "wait"}}})
    wait_until((job.checkpoints / ".agreement.json").exists, "the host's address")
    host.kill()
    absent.kill()
    assert exit_codes(outside_muster(job, 2, steps=3)) == [0, 0]


def test_a_process_can_be_alone(job):
    alone = {"environments": [{}], "handler": {"checkpoint_dir": str(job.home / "new" / "folder")}}
    assert exit_codes(job.start(1, **alone, **NOTICE_AT_5)) == [42]
    assert job.start(1, steps=6, **alone)[0].await_event("ready")["step"] == 5


def test_the_agreements_host_may_be_in_brackets(job):
    gang = job.start(2, env={"MUSTER_AGREEMENT": f"[127.0.0.1]:{job.hold_port()}"}, **NOTICE_AT_5)
    assert exit_codes(gang) == [42, 42]
    assert split_address("[fd00::1]:29400") == ("fd00::1", 29400)


def test_several_processes_may_share_a_replica_in_any_order(job):
    environments = [
        {
            **replica,
            "TORCHELASTIC_RUN_ID": "x",
            "WORLD_SIZE": "4",
            "RANK": str(rank),
            "LOCAL_RANK": str(rank % 2),
        }
        for rank, replica in enumerate(replica for replica in job.new_attempt(2)[::-1] for _ in range(2))
    ]
    gang = job.start(4, environments=environments, ranks={3: NOTICE_AT_5})
    assert exit_codes(gang) == [42] * 4
    assert job.committed_steps() == [saved_step(gang)]
    assert sorted(path.name for path in gang[0].report_dir.iterdir()) == ["0.json", "1.json"]


def test_a_replica_that_is_not_a_trainer_disturbs_nobody(job):
    environments = [{**env, "MUSTER_TRAINERS": "2"} for env in job.new_attempt(3)]
    gang = job.start(2, environments=environments, steps=9, at={"step 5": "wait"}, finish=True)
    gang[0].await_event("waiting")
    before = set(job.checkpoints.iterdir())
    (evaluator,) = job.start(1, environments=environments[2:], handler={"checkpoint_every": 1}, **NOTICE_AT_5)
    assert evaluator.wait() == 42
    assert set(job.checkpoints.iterdir()) == before
    for process in gang:
        process.proceed()
    assert exit_codes(gang) == [0, 0]
    assert gang[0].report()["notice"] is None


def test_strangers_are_refused_and_hold_nobody_up(job):
    environments = job.new_attempt(2)
    gang = job.start(2, environments=environments, steps=3, ranks={1: {"at": {"import": "wait"}}})
    build = "import muster_runtime as m; m.WorkerPreemptionHandler(save=id, restore=id)"
    stale = job.spawn([sys.executable, "-c", build], {**environments[1], "MUSTER_ATTEMPT_TOKEN": "old"})
    assert stale.wait() == 1
    assert "the token is not this attempt's" in stale.errors

    address = ("127.0.0.1", int(environments[0]["MUSTER_AGREEMENT"].split(":")[1]))
    with socket.create_connection(address) as stalled, socket.create_connection(address) as browser:
        stalled.sendall(b"\0\0")
        browser.sendall(b"GET / HTTP/1.1\r\n\r\n")
        gang[1].proceed()
        assert exit_codes(gang) == [0, 0]
