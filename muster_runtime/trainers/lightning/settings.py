"""What decides a run's result, and must therefore be the same in every attempt."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from typing import Any

from muster_runtime.trainers.lightning.sizes import changing_accumulation

OF_THE_TRAINER = (
    "max_epochs",
    "max_steps",
    "min_epochs",
    "min_steps",
    "limit_train_batches",
    "limit_val_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
    "gradient_clip_val",
)
# The steps at which a schedule that is a function is compared. A checkpoint does not hold the function.
PROBES = (1, 3, 10, 100, 1000, 10_000, 100_000)


def settings(trainer: Any, *, tuned: bool) -> dict[str, Any]:
    """Call it before the optimizers are restored, which makes a new find of Tuner's harmless."""
    found = _numbers({name: getattr(trainer, name) for name in OF_THE_TRAINER})
    found["seed"] = trainer.strategy.broadcast(os.environ.get("PL_GLOBAL_SEED"))
    for number, optimizer in enumerate(trainer.optimizers):
        defaults = {} if tuned else _numbers(getattr(optimizer, "defaults", {}))
        found.update(_named(optimizer, number, defaults))
    for number, config in enumerate(trainer.lr_scheduler_configs):
        scheduler = config.scheduler
        values = {} if tuned else _numbers(vars(scheduler))
        for function in getattr(scheduler, "lr_lambdas", [])[:1]:
            for step in PROBES:
                with suppress(Exception):  # it need not be defined beyond the run's end
                    values[f"factor at step {step}"] = float(f"{function(step):.6g}")
        found.update(_named(scheduler, number, _numbers(values)))
    return found


def steps_to_go(trainer: Any) -> int | None:
    """In the runtime's steps: one for each optimizer step, or for each batch under manual optimization."""
    automatic = trainer.lightning_module.automatic_optimization
    limits = []
    if trainer.max_steps != -1:
        if not automatic:
            return None
        limits.append(trainer.max_steps - trainer.global_step)
    if trainer.max_epochs != -1 and math.isfinite(trainer.num_training_batches):
        if changing_accumulation(trainer):
            return None
        in_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        epochs, batches = (
            trainer.fit_loop.epoch_progress.current,
            trainer.fit_loop.epoch_loop.batch_progress.current,
        )
        behind = math.ceil(batches.completed / trainer.accumulate_grad_batches) * (
            epochs.started > epochs.processed
        )
        limits.append(in_epoch * (trainer.max_epochs - epochs.processed) - behind)
    return max(min(limits), 0) if limits else None


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if type(value) in (int, float) and math.isfinite(value) and not name.startswith("_")
    }


def _named(owner: object, number: int, values: dict[str, Any]) -> dict[str, Any]:
    title = type(owner).__name__ + (f" {number + 1}" if number else "")
    return {f"{title}'s {name}": value for name, value in values.items()}
