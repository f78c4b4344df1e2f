"""DistributedDataParallel with momentum under the handler. The global batch depends only on the step."""

import json
import os
import sys

import torch
import torch.distributed as dist

from muster_runtime import WorkerPreemptionHandler

STEPS, BATCH, FEATURES = 30, 12, 4
wait_at = int(sys.argv[1])


def say(event, **details):
    # One write, because ranks under torchrun share their output.
    os.write(1, json.dumps({"event": event, **details}).encode() + b"\n")


dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(FEATURES, 1, dtype=torch.float64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def train_step(step):
    if step == wait_at and rank == 0:
        say("waiting")
        sys.stdin.readline()
    inputs = torch.randn(BATCH, FEATURES, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
    mine = inputs[rank::world_size]
    optimizer.zero_grad()
    (model(mine)[:, 0] - mine.sum(dim=1)).square().mean().backward()
    optimizer.step()
    if rank == 0:
        say("step", step=step)


def save(directory):
    if rank == 0:
        torch.save([model.module.state_dict(), optimizer.state_dict()], directory / "state.pt")


def restore(directory):
    weights, momentum = torch.load(directory / "state.pt")
    model.module.load_state_dict(weights)
    optimizer.load_state_dict(momentum)


handler = WorkerPreemptionHandler(save=save, restore=restore, total_steps=STEPS)
try:
    # A loader process, because torchrun signals a worker's whole process group.
    for step in torch.utils.data.DataLoader(range(handler.total_runs, STEPS), batch_size=None, num_workers=1):
        handler.run(train_step, step)
    say("done", weights=torch.cat([tensor.flatten() for tensor in model.parameters()]).tolist())
finally:
    dist.destroy_process_group()
