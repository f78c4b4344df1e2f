"""A loop written with Accelerate. It knows nothing of Muster. Leave `--cpu` out if each replica has a GPU.

muster run -n 2 --framework pytorch -- accelerate launch --cpu train_accelerate.py
"""

import torch
import toy
from accelerate import Accelerator

accelerator = Accelerator()
torch.manual_seed(0)
model = torch.nn.Linear(toy.FEATURES, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
loader = torch.utils.data.DataLoader(list(zip(toy.inputs, toy.targets, strict=True)), batch_size=8)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for inputs, targets in loader:
    optimizer.zero_grad()
    accelerator.backward((model(inputs) - targets).square().mean())
    optimizer.step()

toy.show_result(accelerator.num_processes, [each.detach().cpu() for each in model.parameters()])
accelerator.end_training()
