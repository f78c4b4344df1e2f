"""Lightning's Trainer, with no line of Muster's. `--checkpoints` makes it preemptible.

muster run -n 2 --framework pytorch --checkpoints -- python train_lightning.py
"""

import lightning
import torch
import toy
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(toy.FEATURES, 16), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1)
        )

    def training_step(self, batch):
        inputs, targets = batch
        return (self.layers(inputs) - targets).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def on_before_optimizer_step(self, optimizer):
        if self.global_rank == 0:
            toy.show_step(self.global_step + 1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


lightning.seed_everything(0)
data = list(zip(toy.inputs, toy.targets, strict=True))
model = Model()
trainer = lightning.Trainer(
    max_epochs=toy.EPOCHS,
    accumulate_grad_batches=2,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(model, DataLoader(data, batch_size=4, shuffle=True), DataLoader(data[:32], batch_size=8))
toy.show_result(trainer.world_size, [each.detach().cpu() for each in model.parameters()])
