import lightning
import torch
from common import TRAIN, VALIDATION, Net, Stream, say_weights, settings
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch, _):
        loss = self.net(**batch)["loss"]
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, _):
        self.log("validation", self.net(**batch)["loss"], sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        steps = 100 if settings.stream else self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class OwnTrainer(lightning.Trainer):
    def fit(self, *args, **kwargs):
        print("fitting")
        return super().fit(*args, **kwargs)


lightning.seed_everything(0)
if settings.trainer == "own loader":
    loader = DataLoader(TRAIN, settings.batch, sampler=range(len(TRAIN))[::-1])
else:
    loader = DataLoader(
        Stream() if settings.stream else TRAIN,
        batch_size=settings.batch,
        shuffle=not settings.stream,
        drop_last=settings.drop_last,
        num_workers=settings.workers,
    )
best = lightning.pytorch.callbacks.ModelCheckpoint("best", monitor="validation")
trainer = (OwnTrainer if settings.trainer == "subclass" else lightning.Trainer)(
    max_epochs=settings.epochs,
    accumulate_grad_batches=settings.accumulation,
    precision="64-true",
    callbacks=[best],
    enable_progress_bar=False,
    logger=lightning.pytorch.loggers.CSVLogger("logs"),
)
model = Model()
trainer.fit(model, loader, DataLoader(VALIDATION, batch_size=2))
if settings.best:
    model = Model.load_from_checkpoint(best.best_model_path)
say_weights(model.net)
