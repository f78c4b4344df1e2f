"""One rank of a toy synchronous job, steered by the JSON in its argument. It needs no framework.

Each step ends in a blocking all-reduce over inherited sockets. The weight depends on every step
and on their order, but not on the number of ranks. Events are printed as lines of JSON.
"""

import json
import os
import signal
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

from muster_runtime import TerminationConfig, WorkerPreemptionHandler

BATCH, MODULUS = 12, 2**61 - 1

options = json.loads(sys.argv[1])
rank, world_size = options["rank"], options["world_size"]
links = [socket.socket(fileno=descriptor) for descriptor in options["links"]]
state = {"step": 0, "weight": 1}


def say(event, **details):
    print(json.dumps({"event": event, **details}), flush=True)


def act(moment):
    """Does what the test asked for at this moment, such as "step 3" or "save 5"."""
    action = options.get("at", {}).get(moment)
    if action == "notice":
        os.kill(os.getpid(), signal.Signals[os.environ.get("MUSTER_SIGNAL", "SIGTERM")])
    elif action == "raise":
        raise ZeroDivisionError(f"bad luck at {moment}")
    elif action == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "wait":
        say("waiting", at=moment)
        sys.stdin.readline()


def read_number(link):
    data = link.recv(16, socket.MSG_WAITALL)
    if len(data) < 16:
        raise ConnectionError("a peer has gone")
    return int.from_bytes(data, "big")


def all_reduce(share):
    if rank > 0:
        links[0].sendall(share.to_bytes(16, "big"))
        return read_number(links[0])
    total = share + sum(map(read_number, links))
    for link in links:
        link.sendall(total.to_bytes(16, "big"))
    return total


def train_step(step):
    assert step == state["step"] + 1
    act(f"step {step}")
    time.sleep(options.get("step_seconds", 0.001))
    share = sum(step * example for example in range(rank, BATCH, world_size))
    total = all_reduce(share) if links else step * sum(range(BATCH))
    state.update(step=step, weight=(state["weight"] * 31 + total) % MODULUS)


def evaluate(step, batches):
    if options.get("save_first", True):
        handler.checkpoint()
    for batch in range(batches):
        act(f"evaluation {step}.{batch}")
        if links:
            all_reduce(0)
        handler.exit_if_noticed()
    say("evaluated", step=step)


def save(directory):
    text = json.dumps(state)
    with (directory / f"shard-{rank}").open("w") as shard:
        shard.write(text[:5])
        shard.flush()
        act(f"save {state['step']}")
        time.sleep(options.get("save_seconds", 0))
        shard.write(text[5:])
    if links:
        all_reduce(0)  # real saves are often collectives too
    say("saved", step=state["step"])


def restore(directory):
    act("restore")
    act(f"restore {int(directory.name.split('-')[1])}")
    shards = [json.loads(path.read_text()) for path in directory.iterdir()]
    assert all(shard == shards[0] for shard in shards)
    state.update(shards[0])


def termination_config():
    fields = options.get("termination", {})
    if "platform" in options:
        return getattr(TerminationConfig, options["platform"])(**fields)
    watcher = Path(options["watch_file"]).exists if "watch_file" in options else None
    return TerminationConfig(watcher, **fields)


arguments = options.get("handler", {})
if "period_seconds" in options:
    arguments["checkpoint_every"] = timedelta(seconds=options["period_seconds"])
act("import")
handler = WorkerPreemptionHandler(
    save=save, restore=restore, termination_config=termination_config(), **arguments
)
say("ready", step=handler.total_runs)
for step in range(handler.total_runs + 1, options.get("steps", 10**9) + 1):
    handler.run(train_step, step)
    act(f"after {step}")
    if batches := options.get("evaluation_batches"):
        evaluate(step, batches)
if options.get("finish"):
    handler.finish()
act("epilogue")
say("done", **state)
