"""The callbacks, on the real trainers. Ranks are forked from a process that has imported the framework."""

import json
import signal

import pytest

from tests.runtime.forking import ForkServer
from tests.runtime.harness import SCRIPTS, child_environment, exit_codes
from tests.support.needs import framework_python

QUIET = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
IMPORTS = {
    "torch": "import lightning, torch._dynamo; from transformers import Trainer",
    "tensorflow": "import keras, tensorflow",
}
ENVIRONMENTS = {"huggingface": "torch", "lightning": "torch", "keras": "tensorflow"}
# Keras 3 cannot fit across TensorFlow workers.
SIZES = {"huggingface": 2, "lightning": 2, "keras": 1}
every_trainer = pytest.mark.parametrize("trainer", ENVIRONMENTS)


@pytest.fixture(scope="session")
def fork_server():
    servers = {}

    def server(name):
        if name not in servers:
            servers[name] = ForkServer(child_environment(QUIET), [framework_python(name)], IMPORTS[name])
        return servers[name]

    yield server
    for each in servers.values():
        each.close()


class Training:
    """The attempts of one script, and what its rank 0 has said in all of them."""

    def __init__(self, job, trainer, size, options):
        self.job, self.trainer, self.size, self.options = job, trainer, size, options
        self.gangs = []

    def attempt(self, code=0, size=None, in_muster=True, env=None, **options):
        """Runs to its end, which must be `code` on every rank. Returns rank 0."""
        size = size or self.size
        options = {"folder": str(self.job.home / f"output-{id(self)}"), **self.options, **options}
        command = ["python", "-S", SCRIPTS / f"{self.trainer}_trainer.py", json.dumps(options)]
        shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.job.hold_port()}
        gang = []
        for rank, muster in enumerate(self.job.new_attempt(size)):
            place = shared | {"RANK": rank, "NODE_RANK": rank, "LOCAL_RANK": 0} | (env or {})
            variables = (muster if in_muster else {}) | {name: str(value) for name, value in place.items()}
            gang.append(self.job.spawn(command, variables))
        assert exit_codes(gang) == [code] * size, "\n".join(process.errors[-3000:] for process in gang)
        self.gangs.append(gang)
        return gang[0]

    def preempt(self, moment, **options):
        """Returns the step that the next attempt starts from."""
        self.attempt(42, notice_at=moment, **options)
        return max(self.job.committed_steps(), default=0)

    def events(self, kind):
        return [event for gang in self.gangs for event in gang[0].events(kind)]

    @property
    def story(self):
        return {kind: self.events(kind) for kind in ("step", "evaluated", "done")}


@pytest.fixture
def training(job, fork_server):
    def make(trainer, size=None, **options):
        job.popen = fork_server(ENVIRONMENTS[trainer]).popen
        return Training(job, trainer, size or SIZES[trainer], options)

    return make


def undisturbed(run):
    """The story of the same script with no callback."""
    plain = Training(run.job, run.trainer, run.size, run.options)
    plain.attempt(callback=None)
    return plain.story


@every_trainer
def test_wherever_notices_come_it_takes_each_step_and_evaluation_once_and_ends_the_same(training, trainer):
    run = training(trainer)
    assert run.preempt("step 2") == 2
    assert run.preempt("start") == 2
    assert run.preempt("evaluation 4") == 4
    assert run.events("evaluated") == [], "the evaluation was cut short"
    assert run.preempt("step 7") == 7
    assert run.preempt("step 12", expect_phase={"evaluation 8": "paused", "step 10": "training"}) == 12
    assert [event["phase"] for event in run.events("phase")] == ["paused", "training"]
    report = run.attempt().report()

    assert (report["phase"], report["step"], report["resumed_step"]) == ("finished", 12, 12)
    assert [event["step"] for event in run.events("step")] == list(range(1, 13))
    assert run.story == undisturbed(run)


@pytest.mark.thorough
@pytest.mark.parametrize("trainer", ["huggingface", "lightning"])
def test_resized_in_mid_epoch_it_matches_to_rounding(training, trainer):
    run = training(trainer, dropout=0, samples=48)
    assert run.preempt("step 2") == 2
    assert run.preempt("step 7", size=3) == 7
    run.attempt(size=1)
    expected = undisturbed(run)
    assert run.events("step") == expected["step"]
    assert run.events("done")[0]["weights"] == pytest.approx(expected["done"][0]["weights"], abs=1e-9)


@pytest.mark.thorough
@every_trainer
def test_killed_in_an_evaluation_it_loses_nothing_and_still_stops_early(training, trainer):
    run = training(trainer, 1, stop_early=True, epochs=9)
    run.attempt(-signal.SIGKILL, die_at="evaluation 8")
    run.attempt()
    assert run.story == undisturbed(run)
    assert len(run.events("step")) == 12


@pytest.mark.thorough
@every_trainer
def test_a_run_that_has_stopped_early_is_not_trained_further(training, job, trainer):
    callback = {"save_before_evaluation": False, "checkpoint_every": 5}
    run = training(trainer, 1, stop_early=True, epochs=9, callback=callback)
    first, again = run.attempt(), run.attempt()
    assert job.committed_steps() == [5, 10, 12]
    assert (again.events("step"), again.events("done")) == ([], first.events("done"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("trainer", "settings"),
    [
        (
            "huggingface",
            {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3},
        ),
        # With one device, the order of the data comes from the global random state.
        ("lightning", {"strategy": "auto", "val_check_interval": 18, "check_val_every_n_epoch": 1}),
    ],
)
def test_outside_muster_with_evaluations_and_an_end_in_mid_epoch(training, job, trainer, settings):
    callback = {"checkpoint_dir": str(job.checkpoints), "save_before_evaluation": False}
    run = training(trainer, 1, settings=settings | {"max_steps": 11}, callback=callback, loader_workers=1)
    assert run.preempt("step 3", in_muster=False) == 3
    assert run.preempt("step 6", in_muster=False) == 6
    assert run.preempt("step 11", in_muster=False) == 11
    run.attempt(in_muster=False)
    assert run.story == undisturbed(run)


@pytest.mark.thorough
@pytest.mark.parametrize("data", ["endless", "unknown length"])
def test_keras_finds_its_place_in_any_kind_of_data(training, data):
    run = training("keras", data=data)
    assert run.preempt("step 10") == 10
    run.attempt()
    assert run.story == undisturbed(run)


@pytest.mark.thorough
def test_keras_refuses_to_go_on_untrained_if_the_saved_batch_is_gone(training):
    run = training("keras")
    run.preempt("step 3")
    assert "batch 3 in epoch 1, which fit() never came to" in run.attempt(1, data="too little").errors
    assert run.events("evaluated") == []


@pytest.mark.thorough
def test_a_second_fit_has_checkpoints_of_its_own(training):
    run = training("keras", fits=2, epochs=1)
    run.preempt("end of fit")
    run.preempt("step 6")
    run.attempt()
    assert run.events("done") == undisturbed(run)["done"]


def test_with_nowhere_to_save_it_says_so_and_trains(training):
    run = training("lightning", 1)
    assert "pass checkpoint_dir" in run.attempt(in_muster=False).errors
    assert len(run.events("step")) == 12


def test_replicas_that_would_train_apart_are_stopped(training):
    errors = training("huggingface", 1).attempt(1, env={"MUSTER_TRAINERS": 2}).errors
    assert "the job has 2 replicas, but the trainer's world size is 1" in errors
