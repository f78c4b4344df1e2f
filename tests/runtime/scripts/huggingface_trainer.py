"""Trainer with all that a careless resume would disturb: shuffling, dropout, accumulation and a schedule
that follows the evaluations."""

import torch
from transformers import EarlyStoppingCallback, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from muster_runtime import split_batch
from muster_runtime.trainers.huggingface import make_preemptible
from tests.runtime.scripts import scenario
from tests.runtime.scripts.scenario import OPTIONS, reach, say

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
data = [{"inputs": row, "labels": row.sum().sin()} for row in torch.randn(scenario.SAMPLES, 4)]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        dropout = torch.nn.Dropout(OPTIONS.get("dropout", 0.2))
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), dropout, torch.nn.Linear(8, 1))

    def forward(self, inputs, labels):
        step = trainer.state.global_step
        reach(f"step {step + 1}" if self.training else f"evaluation {step}")
        return {"loss": (self.layers(inputs)[:, 0] - labels).square().mean()}


class Narrator(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        reach("start")

    def on_optimizer_step(self, args, state, control, **_):
        say("step", step=state.global_step + 1)

    def on_evaluate(self, args, state, control, metrics, **_):
        say("evaluated", step=state.global_step, loss=metrics["eval_loss"])


batch = split_batch(scenario.GLOBAL_BATCH, 2)
settings = {"eval_strategy": "epoch", "save_strategy": "no", "num_train_epochs": scenario.EPOCHS}
arguments = TrainingArguments(
    output_dir=OPTIONS["folder"],
    use_cpu=True,
    report_to="none",
    disable_tqdm=True,
    per_device_train_batch_size=batch.per_device,
    gradient_accumulation_steps=batch.accumulation,
    per_device_eval_batch_size=1,
    learning_rate=0.05,
    lr_scheduler_type="reduce_lr_on_plateau",
    lr_scheduler_kwargs={"patience": 0, "threshold": 0.99, "factor": 0.5},
    metric_for_best_model="loss",
    **settings | OPTIONS.get("settings", {}),
)
stoppers = [EarlyStoppingCallback(2, 100)] if OPTIONS.get("stop_early") else []
trainer = Trainer(
    Model(),
    arguments,
    train_dataset=data,
    eval_dataset=data[: scenario.EVALUATION_BATCHES],
    callbacks=[Narrator(), *stoppers],
)
trainer.remove_callback(PrinterCallback)
if scenario.CALLBACK is not None:
    make_preemptible(trainer, **scenario.CALLBACK)
trainer.train()
say("done", weights=torch.nn.utils.parameters_to_vector(trainer.model.parameters()).tolist())
