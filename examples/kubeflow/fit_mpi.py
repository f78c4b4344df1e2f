"""All-reduce among the ranks that mpirun starts."""

import line
import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
weights = np.zeros(2)
for _ in range(line.STEPS):
    weights -= line.RATE * world.allreduce(line.gradient(weights, world.rank, world.size))
line.report(weights, world.rank, world.size)
