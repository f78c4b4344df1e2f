"""DistributedDataParallel training that loses no step to a preemption. Run it directly or under torchrun:

muster run -n 2 --framework pytorch --checkpoints -- python train.py
muster run -n 2 --framework pytorch --checkpoints -- torchrun train.py
"""

import hashlib
import os
import time

import torch
import torch.distributed as dist

from muster_runtime import WorkerPreemptionHandler

STEPS = int(os.environ.get("STEPS", 200))
STEP_SECONDS = float(os.environ.get("STEP_SECONDS", 0.02))  # slows it down enough to watch
BATCH, FEATURES = 48, 6

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, world = dist.get_rank(), dist.get_world_size()

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(FEATURES, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).to(
    device
)
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def train_step(step):
    # A batch depends on its step alone, so a job of any size, resumed anywhere, learns the same.
    inputs = torch.randn(BATCH, FEATURES, generator=torch.Generator().manual_seed(step))[rank::world].to(
        device
    )
    targets = inputs.sum(dim=1, keepdim=True).sin()
    loss = (model(inputs) - targets).square().sum() * world / BATCH
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0:
        print(f"step {step + 1} loss {loss.item():.4f}")
    time.sleep(STEP_SECONDS)


def save(directory):
    if rank == 0:
        torch.save(
            {"network": network.state_dict(), "optimizer": optimizer.state_dict()}, directory / "state.pt"
        )


def restore(directory):
    state = torch.load(directory / "state.pt", map_location=device)
    network.load_state_dict(state["network"])
    optimizer.load_state_dict(state["optimizer"])


handler = WorkerPreemptionHandler(save=save, restore=restore, total_steps=STEPS)
for step in range(handler.total_runs, STEPS):
    handler.run(train_step, step)

weights = torch.cat([parameter.detach().flatten() for parameter in network.parameters()]).cpu().numpy()
print(f"FINAL step={STEPS} checksum={hashlib.sha256(weights).hexdigest()[:16]} sum={weights.sum():.9f}")
dist.barrier()
dist.destroy_process_group()
