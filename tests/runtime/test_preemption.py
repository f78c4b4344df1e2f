"""After a notice, all ranks save at one step and exit to restart."""

import random
import signal
import time

import pytest

from tests.runtime.forking import ForkServer
from tests.runtime.harness import NOTICE_AT_5, child_environment, exit_codes, expected_weight, saved_step
from tests.support.waiting import wait_until


@pytest.fixture
def forking(job):
    server = ForkServer(child_environment({}))
    job.popen = server.popen
    yield
    job.clean_up()
    server.close()


@pytest.mark.usefixtures("forking")
@pytest.mark.parametrize("seed", range(4))
def test_random_preemptions_always_save_at_one_step_and_lose_nothing(job, seed):
    """Fifty each: any ranks, any moment, any size, ranks of unequal speed, often amid a routine save."""
    chance = random.Random(seed)
    step = 0
    for _ in range(50):
        size = chance.choice([2, 3, 4])
        speeds = {rank: {"step_seconds": chance.choice([0, 0, 0.001, 0.004])} for rank in range(size)}
        gang = job.start(size, ranks=speeds, handler={"checkpoint_every": chance.choice([None, None, 1, 7])})
        assert [process.await_event("ready")["step"] for process in gang] == [step] * size
        time.sleep(chance.uniform(0, 0.02))
        for process in chance.choices(gang, k=chance.randint(1, size + 1)):
            process.signal()
            time.sleep(chance.choice([0, 0, 0.002]))

        assert exit_codes(gang) == [42] * size, [process.errors for process in gang]
        step = saved_step(gang)
        assert [process.report()["step"] for process in gang] == [step] * size
        assert job.committed_steps()[-1] == step
        job.clean_up()

    (last,) = job.start(1, steps=step + 1)
    assert last.await_event("done")["weight"] == expected_weight(step + 1)


@pytest.mark.usefixtures("forking")
def test_a_notice_to_one_rank_at_any_moment_of_an_evaluation_breaks_no_collective(job):
    chance = random.Random(0)
    for _ in range(25):
        gang = job.start(3, evaluation_batches=chance.choice([1, 20, 10**9]))
        gang[0].await_event("saved")
        time.sleep(chance.uniform(0, 0.02))
        chance.choice(gang).signal()
        assert exit_codes(gang) == [42] * 3, [process.errors for process in gang]
        assert [process.report()["step"] for process in gang] == [job.committed_steps()[-1]] * 3
        job.clean_up()


@pytest.mark.parametrize(
    "reason",
    [{"save_first": False}, {"termination": {"time_till_termination": 3600}}],
    ids=["unsaved", "time"],
)
def test_an_evaluation_is_not_cut_short_with_a_step_unsaved_or_with_time_in_hand(job, reason):
    gang = job.start(2, steps=2, evaluation_batches=5, at={"evaluation 1.0": "notice"}, **reason)
    assert exit_codes(gang) == [0 if "termination" in reason else 42] * 2
    assert (gang[0].steps("evaluated")[0], saved_step(gang)) == (1, 2)


def test_a_lone_process_saves_as_it_leaves_the_step_in_which_it_was_notified(job):
    gang = job.start(1, **NOTICE_AT_5)
    assert exit_codes(gang) == [42]
    assert saved_step(gang) == 5


def test_a_resized_job_resumes_where_it_stopped(job):
    for size, step in [(2, 5), (3, 15), (1, 25)]:
        assert (
            exit_codes(job.start(size, ranks={size - 1: {"at": {f"step {step}": "notice"}}})) == [42] * size
        )
    gang = job.start(4, steps=40)
    assert [process.await_event("done")["weight"] for process in gang] == [expected_weight(40)] * 4
    assert gang[0].steps("ready") == [25]


def test_ranks_that_have_drifted_apart_save_at_the_furthest_ones_next_step(job):
    ranks = {0: {"at": {"step 3": "wait"}}, 1: {"at": {"after 20": "wait"}}}
    gang = job.start(2, coupled=False, ranks=ranks)
    for process in gang:
        process.await_event("waiting")
    gang[0].signal()
    gang[1].await_report("notice")
    for process in gang:
        process.proceed()
    assert exit_codes(gang) == [42, 42]
    assert saved_step(gang) >= 21


def test_a_rank_blocked_in_native_code_still_passes_its_notice_on(job):
    first, second = job.new_attempt(2)
    build = "import ctypes, muster_runtime; h = muster_runtime.WorkerPreemptionHandler(save=id, restore=id)\n"
    # A default pthread mutex, locked twice, blocks for ever and is not woken by signals.
    stuck = (
        "lock, mutex = ctypes.CDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(64); lock(mutex)\n"
    )
    blocked = job.python(build + stuck + 'print(\'{"event": "in"}\', flush=True); h.run(lock, mutex)', second)
    other = job.python(build + "input()", first)
    blocked.await_event("in")
    blocked.signal()
    assert other.await_report("notice") == "SIGTERM on rank 1"


def test_the_jobs_own_signal_and_restart_code_are_the_defaults(job):
    gang = job.start(2, env={"MUSTER_SIGNAL": "SIGUSR1", "MUSTER_RESTART_CODE": "77"}, **NOTICE_AT_5)
    assert exit_codes(gang) == [77, 77]
    assert gang[0].report()["notice"].startswith("SIGUSR1")


def test_a_restart_code_of_zero_is_kept(job):
    (process,) = job.start(1, termination={"restart_code": 0}, **NOTICE_AT_5)
    assert process.wait() == 0
    assert process.report()["phase"] != "finished"


def test_a_watcher_function_gives_notice(job):
    flag = job.home / "flag"
    gang = job.start(2, ranks={1: {"watch_file": str(flag)}})
    gang[1].await_event("ready")
    flag.touch()
    assert exit_codes(gang) == [42, 42]
    assert job.committed_steps() == [saved_step(gang)]
    assert gang[0].report()["notice"] == "termination watcher on rank 1"


def test_a_watcher_that_raises_is_polled_again(job):
    process = job.python("""
import time
from muster_runtime import TerminationConfig, WorkerPreemptionHandler
divisors = iter([0, 1])
config = TerminationConfig(lambda: 1 / next(divisors))
handler = WorkerPreemptionHandler(save=id, restore=id, termination_config=config)
while True:
    handler.run(time.sleep, 0.01)
""")
    assert process.wait() == 42
    assert "ZeroDivisionError" in process.errors


def test_forked_children_can_be_terminated_without_preempting_their_parent(job):
    process = job.python("""
import multiprocessing, time
from muster_runtime import WorkerPreemptionHandler
handler = WorkerPreemptionHandler(save=id, restore=id)
def step():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    child.start()
    child.terminate()
    child.join()
    assert child.exitcode == -15, child.exitcode
for _ in range(20):
    handler.run(step)
""")
    assert process.wait() == 0, process.errors
    assert process.report()["notice"] is None


class TestTimeTillTermination:
    def test_it_saves_trains_on_and_saves_again(self, job):
        gang = job.start(2, termination={"time_till_termination": 6}, ranks={1: NOTICE_AT_5})
        assert exit_codes(gang) == [42, 42]
        assert gang[0].steps("saved")[0] in (5, 6)
        assert saved_step(gang) > 6
        assert gang[0].report()["step"] == job.committed_steps()[-1]

    def test_it_does_not_train_on_if_another_save_would_not_fit(self, job):
        gang = job.start(2, termination={"time_till_termination": 4}, save_seconds=1, **NOTICE_AT_5)
        assert exit_codes(gang) == [42, 42]
        assert gang[0].steps("saved") == [5]

    def test_it_never_trains_past_musters_grace(self, job):
        gang = job.start(
            2, termination={"time_till_termination": 3600}, env={"MUSTER_GRACE": "1"}, **NOTICE_AT_5
        )
        assert exit_codes(gang) == [42, 42]
        assert gang[0].steps("saved") == [5]

    def test_the_signal_cuts_a_watchers_long_warning_short(self, job):
        gang = job.start(2, termination={"time_till_termination": 3600}, watch_file=str(job.home))
        first_save = gang[0].await_report("saved_step")
        wait_until(lambda: gang[0].report()["step"] > first_save, "training to go on")
        gang[1].signal()
        assert exit_codes(gang) == [42, 42]
        assert saved_step(gang) > first_save


class TestDuringStartUp:
    @pytest.mark.parametrize("absent", [0, 1])
    def test_a_rank_whose_peer_died_importing_does_not_wait_for_it(self, job, absent):
        gang = job.start(2, ranks={absent: {"at": {"import": "wait"}}})
        gang[absent].await_event("waiting")
        assert gang[1 - absent].await_report("phase") == "starting"
        for process in gang:
            process.signal()
        assert gang[absent].wait() == -signal.SIGTERM
        assert gang[1 - absent].wait() == 42
        assert job.committed_steps() == []

    def test_a_notice_while_restoring_ends_all_ranks_without_a_step(self, job):
        assert exit_codes(job.start(2, **NOTICE_AT_5)) == [42, 42]
        gang = job.start(2, ranks={1: {"at": {"restore": "wait"}}})
        gang[1].await_event("waiting")
        gang[1].signal()
        gang[0].await_report("notice")
        gang[1].proceed()
        assert exit_codes(gang) == [42, 42]
        assert [process.report()["step"] for process in gang] == [5, 5]
        assert job.committed_steps() == [5]


class TestAtTheEnd:
    def test_a_notice_in_the_last_step_lets_the_script_finish(self, job):
        gang = job.start(2, steps=5, handler={"total_steps": 5}, ranks={1: NOTICE_AT_5})
        assert exit_codes(gang) == [0, 0]
        assert job.committed_steps() == [5]
        assert [process.report()["phase"] for process in gang] == ["finished"] * 2

    @pytest.mark.parametrize("ending", [{"handler": {"total_steps": 5}}, {"finish": True}])
    def test_no_step_is_repeated_if_the_epilogue_is_killed(self, job, ending):
        assert exit_codes(job.start(2, steps=5, at={"epilogue": "die"}, **ending)) == [-9, -9]
        gang = job.start(2, steps=5, **ending)
        assert exit_codes(gang) == [0, 0]
        assert (gang[0].steps("ready"), gang[0].steps("saved")) == ([5], [])
        assert gang[0].report()["phase"] == "finished"

    def test_without_total_steps_a_notice_after_the_loop_does_not_deadlock(self, job):
        ranks = {0: {"at": {"epilogue": "wait"}}, 1: {"at": {"step 5": "wait"}}}
        gang = job.start(2, steps=5, coupled=False, ranks=ranks)
        for process in gang:
            process.await_event("waiting")
        gang[1].signal()
        gang[0].await_report("notice")
        gang[1].proceed()
        assert gang[1].wait() == 0
        gang[0].proceed()
        assert gang[0].wait() == 0
        assert [process.report()["phase"] for process in gang] == ["finished"] * 2

    def test_a_rank_that_has_finished_unfreezes_the_rest(self, job):
        ranks = {0: {"steps": 3}, 1: {"steps": 9, "at": {"step 4": "wait", "step 5": "notice"}}}
        gang = job.start(2, coupled=False, ranks=ranks, handler={"checkpoint_every": 8})
        assert gang[0].wait() == 0
        gang[1].proceed()
        assert gang[1].wait() == 0
        assert "No checkpoint from step 8 on: rank 0 has finished" in gang[1].errors

    def test_ranks_that_finish_at_different_steps_save_nothing_and_do_not_wait(self, job):
        gang = job.start(2, coupled=False, finish=True, ranks={0: {"steps": 3}, 1: {"steps": 9}})
        assert exit_codes(gang) == [0, 0]
        assert job.committed_steps() == []
