"""The callbacks, on the real trainers. Ranks are forked from a process that has imported the framework."""

import shutil
import signal
from pathlib import Path

import pytest

from tests.runtime.trainers.training import ENVIRONMENTS, undisturbed

every_trainer = pytest.mark.parametrize("trainer", ENVIRONMENTS)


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
@pytest.mark.parametrize(("trainer", "size"), [("huggingface", 3), ("lightning", 1)])
def test_resized_in_mid_epoch_it_matches_to_rounding(training, trainer, size):
    run = training(trainer, dropout=0, samples=48)
    assert run.preempt("step 2") == 2
    assert run.preempt("step 7", size=size) == 7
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
    run = training("keras", data="unknown length")
    run.preempt("step 3")
    assert "batch 3 in epoch 1, which fit() never came to" in run.attempt(1, data="too little").errors
    assert run.events("evaluated") == []


def test_keras_resumes_from_a_checkpoint_that_release_0_1_wrote(training, job):
    shutil.copytree(Path(__file__).with_name("keras-0.1"), job.checkpoints, dirs_exist_ok=True)
    run = training("keras")
    resumed = run.attempt()
    assert resumed.steps("step") == list(range(7, 13))
    expected = undisturbed(run)["done"][0]["weights"]
    assert resumed.events("done")[0]["weights"] == pytest.approx(expected, abs=1e-5)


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
