"""Data-parallel training in plain NumPy: a small network learns to tell three spirals apart.

    muster run -n 4 --checkpoints -- python train.py

Each worker takes its share of every batch. Worker 0 sums their gradients and sends the sum back.
"""

import json
import os
import time
from multiprocessing.connection import Client, Listener
from pathlib import Path

import numpy as np

from muster_runtime import WorkerPreemptionHandler

STEPS = int(os.environ.get("STEPS", 600))
STEP_SECONDS = float(os.environ.get("STEP_SECONDS", 0.04))  # on one worker; slows it down enough to watch
CRASH_AT_STEP = int(os.environ.get("CRASH_AT_STEP", -1))  # the last worker fails there, once
RANK, WORLD = int(os.environ["MUSTER_RANK"]), int(os.environ["MUSTER_WORLD_SIZE"])
BATCH, HIDDEN, CLASSES = 240, 64, 3


def connect():
    """Worker 0 gets a connection to each of the others, in rank order; they get one to it."""
    host, port = json.loads(os.environ["MUSTER_CLUSTER"])["worker"][0].rsplit(":", 1)
    key = os.environ["MUSTER_ATTEMPT_TOKEN"].encode()
    if RANK == 0:
        with Listener(("", int(port)), backlog=WORLD, authkey=key) as listener:
            peers = [listener.accept() for _ in range(WORLD - 1)]
        return sorted(peers, key=lambda peer: int(peer.recv_bytes()))
    while True:
        try:
            leader = Client((host, int(port)), authkey=key)
        except ConnectionRefusedError:
            time.sleep(0.05)
        else:
            leader.send_bytes(str(RANK).encode())
            return [leader]


def sum_over_workers(vector):
    if RANK:
        peers[0].send_bytes(vector.tobytes())
        return np.frombuffer(peers[0].recv_bytes())
    total = vector + sum(np.frombuffer(peer.recv_bytes()) for peer in peers)
    for peer in peers:
        peer.send_bytes(total.tobytes())
    return total


def spirals(seed):
    """A batch depends on its step alone, so a job of any size, resumed anywhere, learns the same."""
    random = np.random.default_rng(seed)
    labels, radius = random.integers(CLASSES, size=BATCH), random.uniform(0.1, 1, BATCH)
    angle = 2 * np.pi * labels / CLASSES + 4 * radius + random.normal(0, 0.2, BATCH)
    return np.column_stack([radius * np.sin(angle), radius * np.cos(angle), np.ones(BATCH)]), labels


def forward(points):
    first, second = weights[: 3 * HIDDEN].reshape(3, -1), weights[3 * HIDDEN :].reshape(HIDDEN, -1)
    hidden = np.maximum(points @ first, 0)
    scores = np.exp(hidden @ second)
    return hidden, second, scores / scores.sum(axis=1, keepdims=True)


def crash_once():
    marker = Path(os.environ["MUSTER_OUTPUT_DIR"], "crashed")
    if not marker.exists():
        marker.touch()
        raise RuntimeError(f"worker {RANK} crashes on purpose, as CRASH_AT_STEP asks")


def train_step(step):
    if step == CRASH_AT_STEP and RANK == WORLD - 1:
        crash_once()
    points, labels = (whole[RANK::WORLD] for whole in spirals(step))
    hidden, second, chances = forward(points)
    loss = -np.log(chances[np.arange(len(labels)), labels]).sum()
    error = chances - np.eye(CLASSES)[labels]
    gradients = [points.T @ (error @ second.T * (hidden > 0)), hidden.T @ error]
    total = sum_over_workers(np.concatenate([*map(np.ravel, gradients), [loss]])) / BATCH
    weights[:] -= 0.5 * total[:-1]
    time.sleep(STEP_SECONDS / WORLD)
    return total[-1]


def save(directory):
    if RANK == 0:
        np.save(directory / "weights.npy", weights)


def restore(directory):
    weights[:] = np.load(directory / "weights.npy")


weights = np.random.default_rng(0).normal(0, 0.3, (3 + CLASSES) * HIDDEN)
peers = connect()
handler = WorkerPreemptionHandler(save=save, restore=restore, checkpoint_every=200, total_steps=STEPS)
print(f"worker {RANK} of {WORLD} on {os.environ['MUSTER_NODE']}, from step {handler.total_runs}")

for step in range(handler.total_runs, STEPS):
    loss = handler.run(train_step, step)
    if RANK == 0 and (step + 1) % 50 == 0:
        print(f"step {step + 1}  loss {loss:.4f}")

if RANK == 0:
    points, labels = spirals(STEPS)
    np.save(Path(os.environ["MUSTER_OUTPUT_DIR"], "weights.npy"), weights)
    print(f"FINAL step={STEPS} accuracy={np.mean(forward(points)[2].argmax(axis=1) == labels):.3f}")
