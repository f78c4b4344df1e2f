"""All-reduce among the ranks that the operator's variables, or torchrun's, describe."""

import line
import numpy as np
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
weights = np.zeros(2)
for _ in range(line.STEPS):
    gradient = torch.from_numpy(line.gradient(weights, rank, size))
    dist.all_reduce(gradient)
    weights -= line.RATE * gradient.numpy()
line.report(weights, rank, size)
dist.destroy_process_group()
