"""Preemption for Hugging Face's Trainer."""

from __future__ import annotations

import json
import logging
import time
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from typing import Any, Callable

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import SaveStrategy

from muster_runtime.trainers.overrides import overridden
from muster_runtime.trainers.session import Options, Session
from muster_runtime.trainers.torch_random import RandomState

logger = logging.getLogger(__name__)

NOTES = "muster.json"


def make_preemptible(trainer: Trainer, **options: Any) -> None:
    """Makes `trainer.train()` save on notice, and resume from where it last saved.

    This adds a callback. It takes the trainer because a callback alone can neither save nor resume.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"make_preemptible takes a transformers.Trainer, not {trainer!r}")
    if getattr(trainer.train, "preemptible", False):
        raise ValueError("make_preemptible has been called on this trainer already")
    chosen, train = Options(**options), trainer.train

    @wraps(train)
    def train_preemptibly(resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        run = _PreemptionCallback(trainer, kwargs.get("ignore_keys_for_eval"))
        return run.train(chosen, lambda start: train(start or resume_from_checkpoint, *args, **kwargs))

    vars(train_preemptibly)["preemptible"] = True
    trainer.train = train_preemptibly


class _PreemptionCallback(TrainerCallback):
    """Serves one call of `train`."""

    _session: Session

    def __init__(self, trainer: Trainer, ignore_keys_for_eval: list[str] | None) -> None:
        self._trainer = trainer
        self._ignore_keys_for_eval = ignore_keys_for_eval
        self._overrides = ExitStack()
        self._checkpoint: Path | None = None
        self._due: list[str] = []  # what the trainer has yet to do about its latest step

    def train(self, options: Options, train_from: Callable[[str | None], Any]) -> Any:
        trainer = self._trainer
        trainer.accelerator.wait_for_everyone()
        session = options.start(self._save, trainer.args.process_index, trainer.args.world_size)
        if session is None:
            return train_from(None)
        self._session = session
        with self._overrides:
            trainer.add_callback(self)
            self._overrides.callback(trainer.remove_callback, self)
            self._override(trainer, evaluate=partial(self._paused, trainer.evaluate))
            if session.resume_from is None:
                return train_from(None)
            (self._checkpoint,) = session.resume_from.glob("checkpoint-*")
            self._override(trainer.args, restore_callback_states_from_checkpoint=True)
            return train_from(str(self._checkpoint))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Last, so that it sees what the others ask for. Those restored from a checkpoint were put behind it.
        listeners = self._trainer.callback_handler
        listeners.callbacks = [*(each for each in listeners.callbacks if each is not self), self]
        self._session.handler.exit_if_noticed()
        if self._checkpoint:
            self._catch_up(self._checkpoint, state, control)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._session.unpause()
        self._session.handler.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        ends_epoch = float(state.epoch).is_integer() or control.should_training_stop
        due = {"evaluate": control.should_evaluate, "save": control.should_save, "end epoch": ends_epoch}
        self._due = [what for what, is_due in due.items() if is_due]
        self._session.handler.end_step()
        self._prepare_for(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._due = ["end epoch"]
        self._prepare_for(control)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._session.handler.exit_if_noticed()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._session.unpause()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._due = []
        self._session.unpause()
        self._session.handler.finish()

    def _prepare_for(self, control: Any) -> None:
        if control.should_evaluate:
            self._session.save_before_evaluation()
        if control.should_save:
            self._session.pause()

    def _paused(self, evaluate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._session.handler.paused():
            return evaluate(*args, **kwargs)

    def _save(self, directory: Path) -> None:
        trainer, state = self._trainer, self._trainer.state
        whole_and_here = {
            "output_dir": str(directory),
            "push_to_hub": False,
            "save_on_each_node": False,
            "save_only_model": False,
            "save_strategy": SaveStrategy.NO,  # or this folder, soon pruned, may be named the best
            "save_total_limit": None,
        }
        with overridden(trainer.args, **whole_and_here):
            trainer._save_checkpoint(trainer.model_wrapped, trial=None)
        if trainer.is_world_process_zero():
            notes = {
                "due": self._due,
                "stopped_early": trainer.control.should_training_stop and state.global_step < state.max_steps,
                "global_batch": trainer.get_total_train_batch_size(trainer.args),
            }
            (directory / NOTES).write_text(json.dumps(notes))

    def _catch_up(self, checkpoint: Path, state: Any, control: Any) -> None:
        """Trainer resumes with the next step, whatever was due before it and even if there is none."""
        trainer = self._trainer
        notes = json.loads(checkpoint.with_name(NOTES).read_text())
        if (global_batch := trainer.get_total_train_batch_size(trainer.args)) != notes["global_batch"]:
            logger.warning(
                "The global batch has changed from %d to %d, which moves Trainer's place in the data and in "
                "its schedule. muster_runtime.split_batch keeps it constant",
                *(notes["global_batch"], global_batch),
            )
        trainer._load_rng_state(str(checkpoint))
        control.should_log = False  # the loss that it would log was not saved
        control.should_evaluate, control.should_save = "evaluate" in notes["due"], "save" in notes["due"]
        control.should_training_stop = notes["stopped_early"] or state.global_step >= state.max_steps
        self._evaluate_and_save_if_asked()
        if "end epoch" in notes["due"]:
            trainer.callback_handler.on_epoch_end(trainer.args, state, control)
            self._evaluate_and_save_if_asked()
        if notes["due"]:
            caught_up = RandomState()
            self._override(trainer, _load_rng_state=lambda _: caught_up.restore())
        if control.should_training_stop:
            self._override(trainer, _run_epoch=lambda *args, **kwargs: None)

    def _evaluate_and_save_if_asked(self) -> None:
        trainer = self._trainer
        trainer._maybe_log_save_evaluate(
            tr_loss=None,
            grad_norm=None,
            model=trainer.model_wrapped,
            trial=None,
            epoch=int(trainer.state.epoch),
            ignore_keys_for_eval=self._ignore_keys_for_eval,
            start_time=time.time(),
        )

    def _override(self, target: Any, **replacements: Any) -> None:
        self._overrides.enter_context(overridden(target, **replacements))
