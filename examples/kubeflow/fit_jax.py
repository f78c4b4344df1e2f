"""All-gather among the processes that a JAXJob's variables describe."""

import os

import jax
import line
import numpy as np
from jax.experimental import multihost_utils

rank, size = int(os.environ["PROCESS_ID"]), int(os.environ["NUM_PROCESSES"])
coordinator = f"{os.environ['COORDINATOR_ADDRESS']}:{os.environ['COORDINATOR_PORT']}"
jax.distributed.initialize(coordinator, size, rank, cluster_detection_method="deactivate")
weights = np.zeros(2)
for _ in range(line.STEPS):
    weights -= line.RATE * multihost_utils.process_allgather(line.gradient(weights, rank, size)).sum(axis=0)
line.report(weights, rank, size)
