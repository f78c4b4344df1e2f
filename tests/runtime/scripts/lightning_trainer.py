"""Lightning with all that a careless resume would disturb: shuffling, dropout, accumulation and a schedule
that follows the evaluations."""

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader

from muster_runtime import split_batch
from muster_runtime.trainers.lightning import PreemptionCallback
from tests.runtime.scripts import scenario
from tests.runtime.scripts.scenario import OPTIONS, reach, say

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
data = torch.randn(scenario.SAMPLES, 4)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        dropout = torch.nn.Dropout(OPTIONS.get("dropout", 0.2))
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), dropout, torch.nn.Linear(8, 1))

    def loss(self, inputs, name):
        loss = (self.layers(inputs)[:, 0] - inputs.sum(dim=1).sin()).square().mean()
        self.log(name, loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_fit_start(self):
        reach("start")

    def training_step(self, inputs):
        reach(f"step {self.global_step + 1}")
        return self.loss(inputs, "training_loss")

    def on_before_optimizer_step(self, optimizer):
        say("step", step=self.global_step + 1)

    def validation_step(self, inputs):
        reach(f"evaluation {self.global_step}")
        self.loss(inputs, "loss")

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            say("evaluated", step=self.global_step, loss=self.trainer.callback_metrics["loss"].item())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, patience=0, threshold=0.99, factor=0.5
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "training_loss"}}


batch = split_batch(scenario.GLOBAL_BATCH, 2)
callbacks = [] if scenario.CALLBACK is None else [PreemptionCallback(**scenario.CALLBACK)]
if OPTIONS.get("stop_early"):
    callbacks.append(EarlyStopping("loss", min_delta=100, patience=2))
settings = {"strategy": "ddp", "num_nodes": scenario.WORLD_SIZE, "max_epochs": scenario.EPOCHS}
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=1,
    default_root_dir=OPTIONS["folder"],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
    accumulate_grad_batches=batch.accumulation,
    callbacks=callbacks,
    **settings | OPTIONS.get("settings", {}),
)
model = Model()
loader = DataLoader(data, batch.per_device, shuffle=True, num_workers=OPTIONS.get("loader_workers", 0))
trainer.fit(model, loader, DataLoader(data[: scenario.EVALUATION_BATCHES]))
say("done", weights=torch.nn.utils.parameters_to_vector(model.parameters()).tolist())
