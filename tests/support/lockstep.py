"""Two ranks in lock-step over TCP, which say every step that they take. They finish once told to."""

import json
import os
import time
from multiprocessing.connection import Client, Listener
from pathlib import Path

from muster_runtime import WorkerPreemptionHandler

RANK = int(os.environ["MUSTER_RANK"])
FINISH = Path(os.environ["MUSTER_OUTPUT_DIR"], "finish")
state = {"total": 0, "finished": False}


def connect():
    host, port = json.loads(os.environ["MUSTER_CLUSTER"])["worker"][0].rsplit(":", 1)
    while RANK:
        try:
            return Client((host, int(port)))
        except ConnectionRefusedError:
            time.sleep(0.05)
    return Listener((host, int(port))).accept()


def train_step(step):
    mine = (step, FINISH.exists())
    peer.send(mine)
    theirs = peer.recv()
    state.update(total=state["total"] + mine[0] + theirs[0], finished=mine[1] and theirs[1])
    print(f"step {step}")
    time.sleep(0.1)


peer = connect()
with WorkerPreemptionHandler(
    save=lambda folder: (folder / f"{RANK}.json").write_text(json.dumps(state)),
    restore=lambda folder: state.update(json.loads((folder / f"{RANK}.json").read_text())),
) as handler:
    while not state["finished"]:
        handler.run(train_step, handler.total_runs)
print(f"FINAL steps={handler.total_runs} total={state['total']}")
