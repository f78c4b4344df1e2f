import os

import torch
from common import TRAIN, Net, Stream, say_weights, settings

from muster_runtime import WorkerPreemptionHandler

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
net = Net()
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), 0.02)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
parts = (net, optimizer, schedule)


def save(directory):
    if torch.distributed.get_rank() == 0:
        torch.save([part.state_dict() for part in parts], directory / "state.pt")


def restore(directory):
    for part, state in zip(parts, torch.load(directory / "state.pt"), strict=True):
        part.load_state_dict(state)


directory = os.environ.get("MUSTER_CHECKPOINT_DIR", "checkpoints")
handler = WorkerPreemptionHandler(save=save, restore=restore, checkpoint_dir=directory)
batches = handler.batches(
    Stream() if settings.stream else TRAIN,
    2 * settings.batch,
    drop_last=settings.drop_last,
    collate_fn=torch.utils.data.default_collate,
)
for _ in handler.epochs(settings.epochs):
    for batch in batches:
        optimizer.zero_grad()
        (model(**batch)["loss"] * batches.weight).backward()
        optimizer.step()
    schedule.step()
handler.finish()
say_weights(net)
torch.distributed.barrier()
