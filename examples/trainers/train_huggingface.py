"""Hugging Face's Trainer, which needs no line of Muster's to be preempted or resized.

muster run -n 2 --framework pytorch --checkpoints -- python train_huggingface.py
"""

import torch
import toy
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(toy.FEATURES, 16), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1)
        )

    def forward(self, inputs, labels):
        return {"loss": (self.layers(inputs) - labels).square().mean()}


class ShowSteps(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            toy.show_step(state.global_step)


torch.manual_seed(0)
data = [{"inputs": x, "labels": y} for x, y in zip(toy.inputs, toy.targets, strict=True)]
arguments = TrainingArguments(
    output_dir="output",
    num_train_epochs=toy.EPOCHS,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    eval_strategy="epoch",
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(Model(), arguments, train_dataset=data, eval_dataset=data[:32], callbacks=[ShowSteps()])
trainer.train()
toy.show_result(arguments.world_size, [each.detach().cpu() for each in trainer.model.parameters()])
