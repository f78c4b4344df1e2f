"""Real PyTorch, launched directly and by torchrun."""

import pytest

from tests.runtime.harness import SCRIPTS, Job, exit_codes
from tests.support.needs import framework_python

TRAINER = SCRIPTS / "torch_trainer.py"
NEVER = -1
QUIET = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

pytestmark = pytest.mark.thorough


def launch(job, size, wait_at):
    python = framework_python("torch")
    shared = {
        **QUIET,
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(job.hold_port()),
    }
    return [
        job.spawn([python, TRAINER, wait_at], {**env, **shared, "RANK": env["MUSTER_RANK"]})
        for env in job.new_attempt(size)
    ]


def torchrun(job, processes, wait_at):
    (env,) = job.new_attempt(1)
    launcher = {
        "RANK": "0",
        "WORLD_SIZE": "1",
        "PET_NNODES": "1",
        "PET_NODE_RANK": "0",
        "PET_NPROC_PER_NODE": str(processes),
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": str(job.hold_port()),
    }
    command = [framework_python("torch"), "-m", "torch.distributed.run", TRAINER, wait_at]
    return [job.spawn(command, {**env, **QUIET, **launcher})]


def preempt(gang):
    """Signals the last replica while rank 0 is inside a step, and its peers are in the all-reduce."""
    gang[0].await_event("waiting")
    gang[-1].signal()
    gang[0].await_report("notice")
    gang[0].proceed()
    return exit_codes(gang)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("undisturbed"))
    try:
        return launch(job, 2, NEVER)[0].await_event("done")["weights"]
    finally:
        job.clean_up()


def test_preempted_directly_and_under_torchrun_it_ends_bit_identical(job, undisturbed):
    first = launch(job, 2, wait_at=5)
    assert preempt(first) == [42, 42], first[0].errors

    second = torchrun(job, 2, wait_at=15)
    assert preempt(second) == [1], "torchrun hides its workers' exit codes"
    assert second[0].report()["saved_step"] == job.committed_steps()[-1] == 16

    third = launch(job, 2, NEVER)
    assert exit_codes(third) == [0, 0], third[0].errors
    assert [step for gang in (first, second, third) for step in gang[0].steps("step")] == list(range(30))
    assert third[1].await_event("done")["weights"] == undisturbed


def test_resized_it_matches_to_rounding(job, undisturbed):
    assert preempt(launch(job, 3, wait_at=10)) == [42] * 3
    (last,) = launch(job, 1, NEVER)
    assert last.await_event("done")["weights"] == pytest.approx(undisturbed, abs=1e-12)
    assert last.steps("step") == list(range(11, 30))
