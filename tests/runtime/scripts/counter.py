"""A lone process whose runs each count up from their own seed. SCENARIO, a file, says what befalls it."""

import json
import os
import signal
from pathlib import Path

from muster_runtime import WorkerPreemptionHandler


def count(seed, steps=4, total=True):
    state = {"value": seed * 100}
    scenario = json.loads(Path(os.environ["SCENARIO"]).read_text())

    def step():
        state["value"] += 1
        print(json.dumps({"event": "step", "step": state["value"]}), flush=True)
        if state["value"] == scenario.get("notice"):
            signal.raise_signal(signal.SIGTERM)
        if state["value"] == scenario.get("crash") and not Path("crashed").exists():
            Path("crashed").touch()
            os._exit(1)

    handler = WorkerPreemptionHandler(
        save=lambda folder: (folder / "state").write_text(json.dumps(state)),
        restore=lambda folder: state.update(json.loads((folder / "state").read_text())),
        total_steps=steps if total else None,
        checkpoint_every=2,
    )
    for _ in range(handler.total_runs, steps):
        handler.run(step)
    Path(f"done-{seed}").touch()
    print(json.dumps({"event": "result", "step": state["value"]}), flush=True)
    if state["value"] == scenario.get("killed_after"):
        os._exit(42)
