"""Loops over `handler.batches`, as people write them, end in the undisturbed run's state."""

import sys
from textwrap import dedent

import pytest

PRELUDE = """
import json, os, signal, sys
from muster_runtime import WorkerPreemptionHandler
state = {"steps": 0, "weight": 0.0, "rate": 1.0}
handler = WorkerPreemptionHandler(
    save=lambda folder: (folder / "state").write_text(json.dumps(state)),
    restore=lambda folder: state.update(json.loads((folder / "state").read_text())),
    checkpoint_every="never",
)
def train(batch):
    state["steps"] += 1
    if os.environ["STOP"] == f"crash {state['steps']}":
        os._exit(42)
    state["weight"] = 0.9 * state["weight"] + state["rate"] * sum(batch)
    if os.environ["STOP"] == f"notice {state['steps']}":
        signal.raise_signal(signal.SIGTERM)
def decay():
    state["rate"] /= 2
DATA = list(range(8))
"""
ENDING = """
handler.finish()
if os.environ["STOP"] == "export":
    os._exit(42)
print(json.dumps({"event": "end", "step": state}))
"""
LOOPS = {
    "a schedule stepped after each epoch": """
        for epoch in range(4):
            for batch in handler.batches(DATA, 3):
                train(batch)
            decay()
    """,
    "a checkpoint after each epoch": """
        for epoch in handler.epochs(4):
            for batch in handler.batches(DATA, 3):
                train(batch)
            decay()
            handler.checkpoint()
    """,
    "a checkpoint before the schedule's step": """
        for epoch in range(4):
            for batch in handler.batches(DATA, 3):
                train(batch)
            handler.checkpoint()
            decay()
    """,
    "two loaders in each epoch": """
        for epoch in handler.epochs(3):
            for batch in handler.batches(DATA, 3):
                train(batch)
            decay()
            for batch in handler.batches(DATA[:4], 3):
                train(batch)
    """,
    "a warm-up and two stages": """
        for batch in handler.batches(DATA, 3):
            train(batch)
        for stage in range(2):
            for epoch in handler.epochs(2):
                for batch in handler.batches(DATA, 3):
                    train(batch)
            decay()
    """,
    "a stage that stops early": """
        for epoch in handler.epochs(9):
            for batch in handler.batches(DATA, 3):
                train(batch)
            if state["steps"] == 6:
                break
        for epoch in handler.epochs(2):
            for batch in handler.batches(DATA, 3, epochs=2):
                train(batch)
    """,
    "a break after enough steps": """
        for batch in handler.batches(DATA, 3, epochs=None):
            train(batch)
            if state["steps"] >= 13:
                break
    """,
}


def attempt(job, loop, stop):
    script = job.home / "train.py"
    script.write_text(PRELUDE + dedent(loop) + ENDING)
    (env,) = job.new_attempt(1)
    process = job.spawn([sys.executable, "-S", script], env | {"STOP": stop})
    assert process.wait() == (42 if stop else 0), process.errors
    return process.steps("end")


@pytest.mark.parametrize("name", LOOPS)
def test_the_end_is_that_of_the_undisturbed_run(job, name):
    (undisturbed,) = attempt(job, LOOPS[name], "")
    job.checkpoints = job.home / "disturbed"
    for stop in ("notice 2", "crash 5", "notice 6", "crash 8", "notice 9", "notice 10", "export"):
        attempt(job, LOOPS[name], stop)
    assert attempt(job, LOOPS[name], "") == [undisturbed]
