"""Which trainers can be resumed, and how the releases of Transformers differ."""

from __future__ import annotations

import inspect
import math
import re
from types import CodeType
from typing import Any, Iterator

import torch
import transformers
from transformers import Trainer

VERSION = tuple(int(number) for number in re.findall(r"\d+", transformers.__version__)[:2])
OLDEST = (4, 46)
# Until 4.47, a step is due after every so many micro-batches of the whole run, not of the epoch.
STEPS_SPAN_EPOCHS = VERSION < (4, 47)

METHODS = (
    "_inner_training_loop",
    "_load_callback_state",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_maybe_log_save_evaluate",
    "_save_optimizer_and_scheduler",
    "_train_batch_size",
    "get_batch_samples",
)
PARAMETERS = {
    "_inner_training_loop": {"resume_from_checkpoint"},
    "_maybe_log_save_evaluate": {"tr_loss", "model", "epoch"},
    "_run_epoch": {"steps_in_epoch", "num_update_steps_per_epoch"},
}
WHOLE_MODELS = ("NO", "MULTI_")


def why_unsupported(trainer: Trainer) -> str | None:
    release = f"Transformers {transformers.__version__}"
    if VERSION < OLDEST:
        return f"it uses {release}, and the oldest that Muster supports is {OLDEST[0]}.{OLDEST[1]}"
    for name in METHODS:
        if not hasattr(trainer, name):
            return f"{release} is not supported: its Trainer has no {name}"
    for name, needed in PARAMETERS.items():
        if hasattr(Trainer, name) and not needed <= set(inspect.signature(getattr(Trainer, name)).parameters):
            return f"{release} is not supported: its Trainer.{name} takes other arguments"
    for name in ("_inner_training_loop", "_run_epoch"):
        names = names_used(trainer, name)
        if names and name not in names and "get_batch_samples" not in names:
            return f"{type(trainer).__name__} has a training loop of its own"
    if trainer.args.device.type == "xla":
        return "it runs on XLA"
    return None


def why_not_resumable(trainer: Trainer, trial: object) -> str | None:
    if trial is not None:
        return "it is a trial of hyperparameter_search, and a new search would choose other trials"
    args = trainer.args
    samples = length_of(trainer.train_dataset)
    if STEPS_SPAN_EPOCHS and samples and (args.max_steps > 1 or args.num_train_epochs > 1):
        turns = math.ceil(samples / (args.train_batch_size * args.world_size))
        if turns < args.gradient_accumulation_steps:
            return (
                f"an epoch is less than one step, which Transformers {transformers.__version__} cannot resume"
            )
    return None


def is_sharded(trainer: Trainer) -> bool:
    """Whether no one rank holds the whole model and optimizer."""
    return (
        not trainer.accelerator.distributed_type.value.startswith(WHOLE_MODELS)
        or trainer.is_deepspeed_enabled
        or trainer.is_fsdp_enabled
        or any(hasattr(parameter, "device_mesh") for parameter in trainer.model.parameters())
    )


def steps_straddle_epochs(trainer: Trainer, turns: int | None) -> bool:
    """Whether a step may take micro-batches from two epochs. Trainer then steps before the ranks have
    averaged their gradients, so each rank has weights of its own."""
    accumulation = trainer.args.gradient_accumulation_steps
    uneven = accumulation > 1 and (turns is None or turns % accumulation > 0)
    return STEPS_SPAN_EPOCHS and uneven and trainer.state.num_train_epochs > 1


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def is_from_transformers(class_or_method: Any) -> bool:
    return str(getattr(class_or_method, "__module__", "")).startswith("transformers.")


def own_modules(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Those whose class the script, or a library that Muster does not know, has written."""
    for name, module in model.named_modules():
        if not type(module).__module__.startswith(("torch.", "transformers.", "peft.")):
            yield name, module


def is_overridden(trainer: Trainer, method: str) -> bool:
    """Whether a class outside Transformers defines the method."""
    return any(method in vars(kind) for kind in _own_classes(trainer))


def names_used(trainer: Trainer, *methods: str) -> set[str]:
    """The attributes and globals in a subclass's versions of these methods, and in those they call."""
    names: set[str] = set()
    waiting = list(methods)
    while waiting:
        method = waiting.pop()
        for kind in _own_classes(trainer):
            found = names_in(vars(kind).get(method)) - names
            names |= found
            waiting += found
    return names


def names_in(function: Any) -> set[str]:
    code = function if isinstance(function, CodeType) else getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return set()
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def summed(values: torch.Tensor) -> torch.Tensor:
    """Adds up a tensor over the ranks, in place. A lone process has no process group."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.all_reduce(values)
    return values


def _own_classes(trainer: Trainer) -> list[type]:
    return [kind for kind in type(trainer).__mro__ if not is_from_transformers(kind)]
