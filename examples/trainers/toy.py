"""The data that these examples learn from, and what they print."""

import hashlib
import os
import time

import numpy as np

STEP_SECONDS = float(os.environ.get("STEP_SECONDS", 0.1))  # slows it down enough to watch
SAMPLES, FEATURES, EPOCHS = 160, 6, 4

inputs = np.random.default_rng(0).normal(size=(SAMPLES, FEATURES)).astype("float32")
targets = np.sin(inputs.sum(axis=1, keepdims=True))


def show_step(step):
    print(f"step {step}")
    time.sleep(STEP_SECONDS)


def show_result(world_size, weights):
    flat = np.concatenate([np.ravel(each) for each in weights])
    print(f"FINAL world={world_size} checksum={hashlib.sha256(flat).hexdigest()[:16]} sum={flat.sum():.6f}")
