"""Preemption for Lightning's Trainer, from either of its two packages."""

from __future__ import annotations

import math
import pickle
import sys
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable

from muster_runtime.trainers.overrides import overridden
from muster_runtime.trainers.session import Options, Session
from muster_runtime.trainers.torch_random import RandomState

# The two packages' classes do not mix, so follow the one that the script has imported.
if "lightning" not in sys.modules and ("pytorch_lightning" in sys.modules or not find_spec("lightning")):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

CHECKPOINT = "lightning.ckpt"


@dataclass
class _Notes:
    """What one rank needs in order to go on exactly, and Lightning's checkpoint leaves out."""

    random: RandomState
    # Before and after the epoch's iterator was made: a sampler draws its seed at one or the other.
    epoch_random: list[RandomState]
    batches_in_epoch: float
    batches_in_step: int
    metrics: dict[str, Any]
    mid_fit: bool
    stopped_early: bool


class PreemptionCallback(Callback):
    """Makes `trainer.fit()` save on notice, and resume from where it last saved."""

    def __init__(self, **options: Any) -> None:
        self._options = Options(**options)
        self._fit: _Fit | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and not trainer.fast_dev_run and not _is_tuning(trainer):
            fit = _Fit(trainer)
            self._fit = fit if fit.start(self._options) else None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.session.handler.exit_if_noticed()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.session.pause()

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._fit:
            self._fit.session.handler.exit_if_noticed()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.finish()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self.on_train_end(trainer, pl_module)  # which Lightning skips if an earlier attempt had finished

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._fit:
            self._fit.overrides.close()
            self._fit = None


def _is_tuning(trainer: Any) -> bool:
    """Tuner makes its trial runs through `fit`, by way of a callback that ends it early."""
    finders = [each for each in trainer.callbacks if hasattr(each, "_early_exit")]
    for finder in finders:
        if not finder._early_exit:
            raise ValueError(
                f"{type(finder).__name__}'s trials would be saved as training; use Tuner before fit"
            )
    return bool(finders)


class _Fit:
    """Serves one call of `fit`."""

    session: Session

    def __init__(self, trainer: Any) -> None:
        self.overrides = ExitStack()
        self._trainer = trainer
        self._loop = trainer.fit_loop.epoch_loop
        self._max_steps = trainer.max_steps
        self._epoch_random: list[RandomState] = []
        self._resuming: _Notes | None = None
        self._finished = False

    def start(self, options: Options) -> bool:
        trainer, loop = self._trainer, self._loop
        session = options.start(self._save, trainer.global_rank, trainer.world_size)
        if session is None:
            return False
        self.session = session
        # Lightning's own SIGTERM handler would stop the loop with nothing saved.
        self._override(trainer._signal_connector, register_signal_handlers=lambda: None)
        self._override(
            loop,
            on_run_start=partial(self._start_epoch, loop.on_run_start),
            advance=partial(self._advance, loop.advance),
        )
        if session.resume_from:
            self._resume(session.resume_from)
        return True

    def finish(self) -> None:
        self._finished = True
        self.session.unpause()
        self.session.handler.finish()

    def _start_epoch(self, start_epoch: Callable[[Any], None], fetcher: Any) -> None:
        if self._resuming:
            self._return_to_batch(self._resuming, fetcher)
        else:
            before = RandomState()
            start_epoch(fetcher)
            self._epoch_random = [before, RandomState()]

    def _advance(self, train_on_batch: Callable[[Any], None], fetcher: Any) -> None:
        """Its end is the one moment after every hook of a batch and before the validation."""
        self.session.unpause()  # not as validation ends, since ModelCheckpoint writes after that
        if self._resuming:
            self._repeat_end_of_step(self._resuming)
            return
        self.session.handler.begin_step()
        train_on_batch(fetcher)
        if not self._loop._should_accumulate():
            self.session.handler.end_step()
            by_the_clock = getattr(self._trainer, "_val_check_time_interval", None)  # so ranks may differ
            if not by_the_clock and self._loop._should_check_val_fx(fetcher):
                self.session.save_before_evaluation()

    def _save(self, directory: Path) -> None:
        trainer = self._trainer
        trainer.save_checkpoint(directory / CHECKPOINT, weights_only=False)
        metrics = dict(trainer.callback_metrics)
        if self._loop.batch_progress.is_last_batch and not self._finished:
            metrics.update(self._loop._results.metrics(on_step=False)["callback"])
        notes = _Notes(
            random=RandomState(),
            epoch_random=self._epoch_random,
            batches_in_epoch=trainer.num_training_batches,
            batches_in_step=trainer.accumulate_grad_batches,
            metrics={name: value.cpu() for name, value in metrics.items()},
            mid_fit=not self._finished,
            stopped_early=trainer.should_stop,
        )
        (directory / f"rank-{trainer.global_rank}.pickle").write_bytes(pickle.dumps(notes))

    def _resume(self, directory: Path) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        load, until_loaded = connector.resume_start, self.overrides.enter_context(ExitStack())

        def load_ours(_path: Any = None, **options: Any) -> None:
            until_loaded.close()
            if "weights_only" in options:
                options["weights_only"] = False  # the job wrote this file itself
            load(directory / CHECKPOINT, **options)

        until_loaded.enter_context(overridden(connector, resume_start=load_ours))
        # A rank that is new since the save borrows the notes of another.
        saved = len(list(directory.glob("rank-*.pickle")))
        notes: _Notes = pickle.loads((directory / f"rank-{trainer.global_rank % saved}.pickle").read_bytes())
        if not notes.mid_fit:
            trainer.should_stop = notes.stopped_early
            return
        self._resuming = notes
        self._loop.max_steps += self._max_steps != -1  # or the last step's validation would be skipped
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")

    def _return_to_batch(self, notes: _Notes, fetcher: Any) -> None:
        """Lightning restores its counters, but would feed the epoch from its first batch again."""
        self._epoch_random = notes.epoch_random
        done = self._recount_batches(notes)
        if self._loop.batch_progress.is_last_batch or fetcher.combined_loader._state_dicts():
            fetcher.fetched += done
            return
        before, after = notes.epoch_random
        if self._trainer.current_epoch > 0:  # the first epoch's iterator is made as the trainer starts
            before.restore()
            iter(fetcher)
        after.restore()
        for _ in range(done):
            next(fetcher, None)
            self.session.handler.exit_if_noticed()

    def _recount_batches(self, notes: _Notes) -> int:
        """Keeps the same share of the epoch behind it, though a resize may have cut the data differently."""
        progress, trainer = self._loop.batch_progress, self._trainer
        in_epoch, in_step = trainer.num_training_batches, trainer.accumulate_grad_batches
        done: int = progress.current.completed
        if (in_epoch, in_step) == (notes.batches_in_epoch, notes.batches_in_step):
            return done
        steps = math.ceil(done / notes.batches_in_step)
        if math.isfinite(in_epoch):
            steps = (
                steps
                * math.ceil(in_epoch / in_step)
                // math.ceil(notes.batches_in_epoch / notes.batches_in_step)
            )
        now_done: int = min(steps * in_step, in_epoch)
        progress.total.increment_by(progress.total.completed * now_done // done - progress.total.completed)
        progress.current.increment_by(now_done - done)
        return now_done

    def _repeat_end_of_step(self, notes: _Notes) -> None:
        """Stands in for the saved step, so that the loop goes on to the validation and the epoch's end."""
        trainer, self._resuming = self._trainer, None
        self._loop.max_steps = self._max_steps
        trainer.fit_loop._restarting = self._loop.val_loop.restarting = False
        trainer.should_stop = notes.stopped_early
        trainer.callback_metrics.update(notes.metrics)
        notes.random.restore()

    def _override(self, target: Any, **replacements: Any) -> None:
        self.overrides.enter_context(overridden(target, **replacements))
