"""Enters Lightning's loops at the end of a step, as if they had never been left."""

from __future__ import annotations

from typing import Any

from muster_runtime.trainers.overrides import overridden

OF_THE_VALIDATION = ("_has_run", "_last_val_dl_reload_epoch", "_seen_batches_per_dataloader")
RESTART_FLAGS = ("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint")


def state(trainer: Any) -> dict[str, Any]:
    validation = trainer.fit_loop.epoch_loop.val_loop
    return {
        # True in the first epoch after a ckpt_path of the script's own, where it holds back a schedule.
        "restarting": trainer.fit_loop._restarting,
        "validation": {name: getattr(validation, name) for name in OF_THE_VALIDATION},
    }


def restore(trainer: Any, counters: dict[str, Any], saved: dict[str, Any]) -> None:
    trainer.fit_loop.load_state_dict(counters)
    _forget_restart(trainer.fit_loop)
    trainer.fit_loop._restarting = saved.get("restarting", False)
    vars(trainer.fit_loop.epoch_loop.val_loop).update(saved.get("validation", {}))


def finish_epoch(trainer: Any) -> None:
    """The validation that was due after the saved step, the remaining batches, and the epoch's end."""
    fit_loop, epochs = trainer.fit_loop, trainer.fit_loop.epoch_loop
    epochs.on_advance_end(fit_loop._data_fetcher)
    with overridden(epochs, reset=lambda: None, on_run_start=lambda _fetcher: None):
        fit_loop.advance()
    fit_loop.on_advance_end()


def run_epochs(trainer: Any) -> None:
    fit_loop = trainer.fit_loop
    fit_loop._restarting = False
    fit_loop._combined_loader_states_to_load = []
    while not fit_loop.done:
        fit_loop.on_advance_start()
        fit_loop.advance()
        fit_loop.on_advance_end()


def _forget_restart(loop: Any) -> None:
    for name, value in vars(loop).items():
        if name in RESTART_FLAGS:
            vars(loop)[name] = False
        elif hasattr(type(value), "restarting"):
            _forget_restart(value)
