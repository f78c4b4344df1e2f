"""Several runs in one job never take each other's checkpoints."""

import json
import shutil
import sys
from textwrap import dedent

import pytest

from muster_runtime import latest_checkpoint
from tests.runtime.harness import SCRIPTS

ONE_SEED = "import os, sys; count(int(os.environ.get('SEED') or sys.argv[1]))"


@pytest.fixture
def attempt(job):
    """Runs a shell command, in which `train` is the script. Returns its steps and its runs' results."""
    shutil.copy(SCRIPTS / "counter.py", job.home)

    def run(script, command="exec $train", code=0, env=None, **scenario):
        (job.home / "train.py").write_text(f"from counter import *\n{dedent(script)}")
        (job.home / "scenario").write_text(json.dumps(scenario))
        variables = {"train": f"{sys.executable} -S train.py", "SCENARIO": "scenario", **(env or {})}
        shell = ["bash", "-ec", f"cd {job.home}; {command}"]
        run.process = process = job.spawn(shell, job.new_attempt(1)[0] | variables)
        assert process.wait() == code, process.errors
        return process.steps("step"), process.steps("result")

    return run


LOOPS = {
    "in the shell": (ONE_SEED, "for seed in 1 2 3; do {skip} $train $seed; done"),
    "by a variable": (ONE_SEED, "for seed in 1 2 3; do {skip} SEED=$seed $train; done"),
    "by a file of settings": (
        "count(int(Path('run.json').read_text()))",
        "for seed in 1 2 3; do echo $seed >run.json; {skip} $train --config run.json; done",
    ),
    "in the script": ("for seed in (1, 2, 3):\n    {skip}count(seed)", "exec $train"),
    "with no total": ("for seed in (1, 2, 3):\n    {skip}count(seed, total=False)", "exec $train"),
    "in stages": ("seed = 1; {skip}count(1)\nseed = 2; {skip}count(2)\ncount(3)", "exec $train"),
}


def loop(name, skipping):
    script, command = LOOPS[name]
    return (
        script.format(skip="Path(f'done-{seed}').exists() or " * skipping),
        command.format(skip="[ -e done-$seed ] ||" * skipping),
    )


@pytest.mark.parametrize("skipping", [False, True], ids=["repeating", "skipping what is done"])
@pytest.mark.parametrize("name", LOOPS)
def test_each_run_goes_on_from_its_own_step(attempt, job, name, skipping):
    assert attempt(*loop(name, skipping), 42, notice=201) == ([101, 102, 103, 104, 201], [104])
    steps, results = attempt(*loop(name, skipping))
    assert (steps, results) == ([202, 203, 204, 301, 302, 303, 304], [104, 204, 304][skipping:])
    assert attempt.process.report()["run"] == 3
    assert latest_checkpoint(job.checkpoints).directory.parent.name == "run-3"


@pytest.mark.parametrize("name", [name for name in LOOPS if name != "with no total"])
def test_a_run_that_never_began_does_not_take_the_skipped_one_before_it(attempt, name):
    attempt(*loop(name, True), 42, killed_after=104)
    assert attempt(*loop(name, True))[1] == [204, 304]


def test_identical_runs_are_told_apart_by_their_order(attempt):
    thrice = ("count(1)", "for _ in 1 2 3; do $train; done")
    assert attempt(*thrice)[0] == [101, 102, 103, 104] * 3
    assert attempt(*thrice) == ([], [104] * 3)


def test_runs_side_by_side_each_find_their_own(attempt):
    both = (ONE_SEED, "$train 1 & $train 2 & wait")
    attempt(*both, notice=101, crash=203)
    steps, results = attempt(*both)
    assert (sorted(steps), sorted(results)) == ([102, 103, 104, 203, 204], [104, 204])


def test_a_retry_loop_resumes_the_run_that_crashed(attempt):
    assert attempt("count(1)", "until $train; do :; done", crash=103)[0] == [101, 102, 103, 103, 104]


@pytest.mark.parametrize("script", ["count(1)", "count(1)\ncount(2)"])
def test_a_jobs_only_command_resumes_whatever_its_arguments(attempt, script):
    last = 100 * script.count("count")
    attempt(script, "$train --name monday; true", 42, notice=last + 1)
    assert attempt(script, "$train --name tuesday; true")[0] == [last + 2, last + 3, last + 4]


def test_a_jobs_only_run_resumes_though_its_settings_hold_the_time(attempt):
    attempt("count(1)", "echo monday >run.yaml; $train run.yaml; true", 42, notice=101)
    assert attempt("count(1)", "echo tuesday >run.yaml; $train run.yaml; true")[0] == [102, 103, 104]


def test_a_run_with_other_settings_does_not_take_over_one_that_crashed(attempt):
    script, command = loop("by a file of settings", False)
    assert attempt(script, f"set +e; {command}", crash=103)[1] == [204, 304]


def test_another_job_is_told_how_to_choose_among_several_runs(attempt):
    attempt(ONE_SEED, "$train 1; $train 2")
    assert attempt(ONE_SEED, "$train 2 --more", 1, env={"MUSTER_JOB": "8"}) == ([], [])
    assert "resumes from trained 2 times" in attempt.process.errors


def test_a_jobs_only_run_is_found_from_another_branch_of_the_script(attempt):
    attempt("count(1)", code=42, notice=101)
    assert attempt("\n\ncount(1)")[0] == [102, 103, 104]


def test_a_match_that_is_in_doubt_fails_and_touches_nothing(attempt, job):
    attempt(ONE_SEED, "$train 1 monday; $train 2 monday", 42, notice=201)
    assert attempt(ONE_SEED, "$train 1 tuesday; $train 2 tuesday", 1) == ([], [])
    assert "cannot tell whether this run continues the one in" in attempt.process.errors
    assert attempt(ONE_SEED, "$train 1 monday; $train 2 monday")[0] == [202, 203, 204]


def test_another_job_goes_on_from_an_only_run_with_any_script(attempt):
    attempt("count(1)", "$train --pretrain; true")
    assert attempt("\ncount(9, steps=6)", "$train --more; true", env={"MUSTER_JOB": "8"})[0] == [105, 106]


def test_the_checkpoints_of_release_0_1_are_resumed(attempt, job):
    for folder, value in ((job.checkpoints, 104), (job.checkpoints / "run-2", 202)):
        saved = folder / f"step-00000000{value % 100}-5f3a9c1e"
        saved.mkdir(parents=True)
        size = (saved / "state").write_text(json.dumps({"value": value}))
        marker = {"attempt": 1, "files": {"state": size}, "step": value % 100, "time": 1.5, "world_size": 1}
        saved.with_suffix(".json").write_text(json.dumps(marker))
    assert attempt("count(1)\ncount(2)") == ([203, 204], [104, 204])


def test_arguments_are_not_stored_since_they_may_be_secret(attempt, job):
    attempt("count(1)", "TOKEN=hunter2 $train --key hunter2; true")
    assert "hunter2" not in (job.checkpoints / ".run.json").read_text()
