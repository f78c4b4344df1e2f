"""Which of Lightning's two packages a trainer is from, and whether Muster can serve it."""

from __future__ import annotations

import re
from importlib import import_module
from operator import attrgetter
from typing import Any

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
OLDEST = (2, 2)

# What is used of a trainer's private parts, by the path to the object that has it.
PRIVATE_PARTS = {
    "_accelerator_connector": ("use_distributed_sampler"),
    "_checkpoint_connector": (
        "_ckpt_path _loaded_checkpoint dump_checkpoint resume_start _restore_modules_and_callbacks "
        "restore_training_state restore_precision_plugin_state restore_optimizers_and_schedulers"
    ),
    "_data_connector": ("_prepare_dataloader"),
    "_logger_connector": (
        "_callback_metrics _logged_metrics _progress_bar_metrics _current_fx _first_loop_iter log_metrics"
    ),
    "_signal_connector": ("register_signal_handlers"),
    "fit_loop": (
        "_combined_loader _combined_loader_states_to_load _data_fetcher _restarting "
        "_should_reload_train_dl _last_train_dl_reload_epoch _load_combined_loader_states setup_data "
        "on_run_start on_advance_start advance on_advance_end on_run_end"
    ),
    "fit_loop.epoch_loop": (
        "_results _on_before_fetch _on_after_fetch _should_accumulate _should_check_val_fx reset "
        "on_run_start advance on_advance_end"
    ),
    "fit_loop.epoch_loop.automatic_optimization": ("_make_closure"),
    "fit_loop.epoch_loop.val_loop": (
        "_combined_loader _evaluation_step _has_run _last_val_dl_reload_epoch _on_evaluation_start "
        "_results _seen_batches_per_dataloader"
    ),
    "__class__": ("_fit_impl _run_sanity_check"),
    "strategy": ("restore_checkpoint_after_setup"),
}


def package_of(trainer: Any) -> str:
    modules = [base.__module__ for base in reversed(type(trainer).__mro__)]
    return next(name for module in modules for name in PACKAGES if module.startswith(name))


def part(trainer: Any, module: str) -> Any:
    """A module of the trainer's own package."""
    return import_module(f"{package_of(trainer)}.{module}")


def is_built_in(thing: object, *names: str) -> bool:
    """Whether it is an instance of one of the classes that Lightning has under these names."""
    return any(
        base.__name__ in names and base.__module__.startswith(PACKAGES) for base in type(thing).__mro__
    )


def is_sharded(trainer: Any) -> bool:
    """FSDP, DeepSpeed and their kin, whose checkpoints only the strategy can write and read."""
    return bool(trainer.strategy.restore_checkpoint_after_setup)


def why_unsupported(trainer: Any) -> str | None:
    version = import_module(package_of(trainer)).__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
        return f"Lightning {version} is not supported; {OLDEST[0]}.{OLDEST[1]} and later are"
    for path, names in PRIVATE_PARTS.items():
        for name in names.split():
            try:
                attrgetter(f"{path}.{name}")(trainer)
            except AttributeError:
                return f"Lightning {version} is not supported: its Trainer has no {path}.{name}"
    return None


def obstacle(trainer: Any) -> str | None:
    """Why this run could not be resumed exactly. Ask once the model has added its own callbacks."""
    for callback in trainer.callbacks:
        if is_built_in(callback, "ModelPruning"):
            return "ModelPruning leaves its masks out of checkpoints"
        if is_built_in(callback, "LearningRateFinder", "BatchSizeFinder"):
            return f"{type(callback).__name__}'s trials would be saved as training; use Tuner before fit"
    return None
