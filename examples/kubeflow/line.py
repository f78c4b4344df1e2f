"""The problem that every example here solves: find y = 3x + 1, with each rank holding only some points."""

import os

import numpy as np

STEPS = int(os.environ.get("STEPS", 60))
RATE = 0.8
POINTS = 24


def shard(rank, size):
    """A run of neighbouring points, as rows of (x, 1), and their y."""
    x = np.array_split(np.linspace(-1, 1, POINTS), size)[rank]
    return np.stack([x, np.ones_like(x)], axis=1), 3 * x + 1


def gradient(weights, rank, size):
    """This rank's part. Summed over the ranks, it is the gradient of half the mean squared error."""
    rows, y = shard(rank, size)
    return rows.T @ (rows @ weights - y) / POINTS


def report(weights, rank, size):
    slope, intercept = weights
    os.write(1, f"rank {rank} of {size}: y = {slope:.3f}x + {intercept:.3f}\n".encode())
