import torch
from common import TRAIN, VALIDATION, Net, Stream, say_weights, settings
from transformers import Trainer, TrainingArguments, set_seed


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        return (2 * outputs["loss"], outputs) if return_outputs else 2 * outputs["loss"]


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(torch.utils.data.DataLoader(TRAIN, batch_size=settings.batch))


# Accelerate needs this to span CPUs, and PyTorch 2.1 has it only for GPUs.
vars(torch.cpu).setdefault("set_device", lambda _: None)
set_seed(0)
net = Net()
best = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=settings.batch,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=settings.accumulation,
    dataloader_drop_last=settings.drop_last,
    dataloader_num_workers=settings.workers,
    num_train_epochs=settings.epochs,
    max_steps=30 if settings.stream else -1,
    learning_rate=0.02,
    warmup_steps=3,
    logging_steps=5,
    report_to=[],
    disable_tqdm=True,
    label_names=["labels"],
    **(best if settings.best and not settings.stream else {"save_strategy": "no"}),
)
trainer = {"plain": Trainer, "subclass": OwnLoss, "own loader": OwnLoader}[settings.trainer](
    net, arguments, train_dataset=Stream() if settings.stream else TRAIN, eval_dataset=VALIDATION
)
trainer.train()
say_weights(net)
