"""The training loop's view of the runtime."""

from __future__ import annotations

import atexit
import logging
import os
import sys
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Callable, ClassVar, ContextManager, Iterable, Iterator, Mapping, NoReturn, TypeVar

from muster_runtime import split
from muster_runtime.agreement.timing import Every
from muster_runtime.batches.loader import Batches
from muster_runtime.batches.position import Position, Rounds
from muster_runtime.declaration import declare
from muster_runtime.environment import find_place, in_muster
from muster_runtime.errors import MusterError, describe
from muster_runtime.gang import Bystander, Gang, Plan
from muster_runtime.notices import SignalListener, WatcherThread
from muster_runtime.platforms import Notice
from muster_runtime.progress import Progress, Reporter
from muster_runtime.runs.identity import identify_run
from muster_runtime.sizes import SizeLimit, batch_is_fixed
from muster_runtime.tensorflow.adapter import CheckpointAdapter, is_end_of_data, place_in_cluster
from muster_runtime.termination import TerminationConfig

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class WorkerPreemptionHandler:
    """Makes a training loop survive preemption. Build one in the main thread of every rank.

        handler = WorkerPreemptionHandler(save=save, restore=restore, total_steps=STEPS)
        for step in range(handler.total_runs, STEPS):
            handler.run(train_step, step)

    Building it waits for the other ranks and restores the newest checkpoint. After a notice to any
    rank, all of them save at one step and `run` raises SystemExit with the restart code.

    save, restore: called on every rank with the checkpoint's directory, a Path. `save` may return a
        future. TensorFlow scripts may pass `cluster_resolver` and `checkpoint` instead.
    checkpoint_dir: shared by all ranks. By default MUSTER_CHECKPOINT_DIR.
    checkpoint_every: a number of steps or a timedelta between routine checkpoints, or "never". By
        default, as often as costs about 2% of the time.
    total_steps: the step at which `finish` is called for you.
    keep: how many checkpoints to keep.
    rank, world_size: for processes that the environment does not describe.
    startup_timeout: seconds to wait for the other ranks.
    """

    _latest: ClassVar[WorkerPreemptionHandler | None] = None
    _restores_later = _never_fails = False  # see Plan

    @classmethod
    def is_training(cls) -> bool:
        """Whether this process is in the middle of a run."""
        return bool(cls._latest and not cls._latest._closed and not cls._latest._progress.finished)

    def __init__(
        self,
        cluster_resolver: Any = None,
        checkpoint: Any = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        termination_config: TerminationConfig | None = None,
        *,
        save: Callable[[Path], object] | None = None,
        restore: Callable[[Path], object] | None = None,
        checkpoint_every: Every = None,
        total_steps: int | None = None,
        keep: int = 3,
        rank: int | None = None,
        world_size: int | None = None,
        startup_timeout: float = 1800,
    ) -> None:
        config = TerminationConfig() if termination_config is None else termination_config
        if not isinstance(config, TerminationConfig):
            raise TypeError(f"termination_config must be a muster_runtime.TerminationConfig, not {config!r}")
        _check_numbers(checkpoint_every, total_steps, keep, startup_timeout)
        place = find_place(rank, world_size, place_in_cluster(cluster_resolver))
        if checkpoint is not None and save is None and restore is None:
            adapter = CheckpointAdapter(checkpoint, chief=place.rank == 0)
            save, restore, checkpoint_dir = adapter.save, adapter.restore, checkpoint_dir or adapter.directory
        elif checkpoint is not None or not callable(save) or not callable(restore):
            raise TypeError("pass either the functions save= and restore=, or a TensorFlow checkpoint")
        plan = Plan(
            save,
            restore,
            checkpoint_root(checkpoint_dir),
            checkpoint_every,
            total_steps,
            keep,
            startup_timeout,
            self._restores_later,
            self._never_fails,
        )
        if self._latest and (in_muster() or self._restores_later):
            self._latest._make_way()

        self.rank = place.rank
        self.world_size = place.world_size
        self._alone = place.world_size == 1 or not place.trains
        self._total_steps = total_steps
        self._restart_code = config.restart_code
        self._pid = os.getpid()
        self._closed = False
        self._declared = False
        self._position: Position | None = None
        self._counts_batches: bool | None = None  # whether `batches` ends the steps, or the script does
        self._batch_of_step: int | None = None
        self._save_wanted = False
        self._progress = Progress(place.rank, place.world_size)
        self._progress.total_steps = total_steps
        self._progress.limits["split"] = split.latest_limit
        self._gang = Gang(plan, place, self._progress) if place.trains else Bystander()
        self._signals = SignalListener(config, self._on_notice)
        report_dir = os.environ.get("MUSTER_REPORT_DIR")
        self._reporter = Reporter(self._progress, Path(report_dir)) if report_dir else None
        self._watcher: WatcherThread | None = None
        atexit.register(self._at_exit)
        WorkerPreemptionHandler._latest = self
        try:
            self._start(config)
        except BaseException:
            self.close()
            raise

    def _start(self, config: TerminationConfig) -> None:
        with self._sharing_errors():
            go_on = self._gang.start()
        if not go_on:
            self._exit_for_restart()
        if watch := config.termination_watcher_function:
            self._watcher = WatcherThread(watch, config.time_till_termination, self._on_notice)
        self._begin()

    def _begin(self) -> None:
        if self._total_steps is not None and self.total_runs >= self._total_steps:
            self.finish()

    def _make_way(self) -> None:
        """A notice that came after this run's last step is not repeated, so it is obeyed here."""
        if os.getpid() != self._pid:
            return
        if self._progress.error is None or self._restores_later:
            self._gang.record_finish()  # a loop of the script's own that failed may be about to try again
        if self.noticed:
            self._exit_for_restart()
        self.close()

    @property
    def total_runs(self) -> int:
        """How many steps are complete, in this attempt and all before it."""
        return self._progress.step

    @property
    def noticed(self) -> bool:
        """Whether any rank has had a notice."""
        return self._progress.notice is not None

    def run(self, train_step: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        """Calls `train_step` as one step, then saves if that is due, and exits if it is time to."""
        self.begin_step()
        try:
            result = train_step(*args, **kwargs)
        except Exception as error:
            self._step_failed(error)
            raise
        self.end_step()
        return result

    def batches(
        self,
        dataset: Any,
        batch_size: int,
        *,
        epochs: int | None = 1,
        shuffle: bool | None = None,
        seed: int = 0,
        drop_last: bool = False,
        **loader_options: Any,
    ) -> Batches:
        """This rank's part of each global batch of `batch_size`, from where the last attempt stopped.

        Each batch is one step, whether or not you pass it to `run`. A PyTorch dataset is read through a
        DataLoader, which gets `loader_options`. All but streams are shuffled unless you say otherwise.
        """
        if not isinstance(self._gang, Gang):
            raise MusterError("batches are for replicas that train in step, and this one does not")
        choices: dict[str, Any] = {"epochs": epochs, "shuffle": shuffle, "seed": seed, "drop_last": drop_last}
        return Batches(self, self._place_in_data(), dataset, batch_size, options=loader_options, **choices)

    def epochs(self, count: int) -> Rounds:
        """`range(count)`, without the epochs of `batches` that earlier attempts have left behind."""
        call = identify_run(alone=False)
        return self._place_in_data().rounds(count, call.call_site + call.loops)

    def limit_sizes(self, world_sizes: Iterable[int], reason: str) -> None:
        """Says that the run can go on only with these numbers of processes. Every rank must call it."""
        self._gang.limit_sizes(SizeLimit(sorted({*world_sizes, self.world_size}), reason))

    def begin_step(self) -> None:
        """With `end_step`, takes the place of `run` where a step is not a call of yours."""
        progress = self._progress
        if progress.error or progress.finished or self._closed:
            self._check_usable()
        progress.step_started()

    def end_step(self) -> None:
        """Counts the step, then saves if that is due, and exits if it is time to."""
        progress = self._progress
        progress.step_completed()
        if self._signals.pending:
            self._signals.deliver()
        must_save = self._gang.must_save_after(progress.step)
        if progress.step == self._total_steps:
            self.finish()
        elif must_save or self._save_wanted:
            self._check_usable()
            required, self._save_wanted = self._save_wanted, False
            self._save(required=required)

    def exit_if_noticed(self) -> None:
        """Cuts long work between steps short: exits if it is time to, provided that this step is saved.

        Every rank must call it equally often, such as after each batch of an evaluation.
        """
        if self._progress.finished:
            return
        self._check_usable()
        if self._signals.pending:
            self._signals.deliver()
        if self._gang.must_halt():
            self._exit_for_restart()

    def checkpoint(self) -> None:
        """Saves now, unless this step is saved already. Every rank must call it after the same step."""
        self._check_usable()
        if self._batch_of_step == self.total_runs:
            self._save_wanted = True  # nothing says whether the batch in hand has been trained on yet
        else:
            if self._position:
                self._position.before_save(finished=False)
            self._save(required=True)

    def paused(self) -> ContextManager[None]:
        """Marks work between steps, such as evaluation, that must not be taken for a hang."""
        return self._progress.paused()

    def finish(self) -> None:
        """Says that training is done, and saves the last step. Every rank must call it.

        A notice no longer ends the process. If the rest of the script is cut short, the next attempt
        resumes from here.
        """
        self._finish(anew=False)

    def _finish(self, *, anew: bool) -> None:
        if self._progress.finished:
            return
        self._check_usable()
        if self._position:
            self._position.before_save(finished=True)
        with self._sharing_errors():
            self._gang.save(required=True, last=True, anew=anew)
        if self._progress.restart_reason:
            self._exit_for_restart()
        self._gang.record_finish()
        self._progress.finish()
        self._gang.leave()

    def close(self) -> None:
        """Leaves the gang without saving, and gives the signal back. Exiting does this for you."""
        atexit.unregister(self._at_exit)
        self._shut_down(exiting=False)

    def __enter__(self) -> WorkerPreemptionHandler:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Finishes if the block ran to its end, and closes."""
        try:
            if error is None and not self._closed:
                self.finish()
            elif error is not None and not isinstance(error, SystemExit):
                self._share(error)
        finally:
            self.close()

    def _save(self, *, required: bool, needless: bool = False) -> None:
        with self._sharing_errors():
            go_on = self._gang.save(required=required, needless=needless)
        if not go_on:
            self._exit_for_restart()

    def _place_in_data(self) -> Position:
        if self._position is None:
            resumed = self._gang.resumed
            self._position = Position(
                resumed.facts.get("position") if resumed else None,
                self._restore_again,
                may_go_on=not in_muster() or bool(resumed and resumed.inherited),
            )
            self._gang.facts["position"] = self._position.state
        return self._position

    def _restore_again(self) -> None:
        assert isinstance(self._gang, Gang)
        with self._sharing_errors(), self.paused():
            self._gang.restore_again()

    def _step_through(self, batches: Iterator[Any]) -> Iterator[Any]:
        while not self._progress.finished and (batch := next(batches, batches)) is not batches:
            step = self._batch_of_step = self.total_runs
            self.begin_step()
            try:
                yield batch
            finally:
                self._batch_of_step = None
            uncounted = self.total_runs == step
            if self._counts_batches not in (None, uncounted) or self.total_runs > step + 1:
                raise MusterError(
                    "each batch of handler.batches is one step: call run once for every batch, or never. "
                    "To accumulate gradients, split the batch within the step"
                )
            self._counts_batches = uncounted
            if uncounted and not self._progress.finished:
                self.end_step()

    def _advise_sizes(self, limit: SizeLimit) -> None:
        self._progress.limits["batches"] = limit if batch_is_fixed() else None

    def _declare(self, settings: Mapping[str, Any], data: Mapping[str, Any]) -> None:
        """Returns only if the run has the settings and the data that its checkpoint had."""
        if self._declared or self._progress.finished or not isinstance(self._gang, Gang):
            return
        self._declared = True
        with self._sharing_errors():
            go_on = declare(self._gang, self.world_size, settings, data)
        if not go_on:
            self._exit_for_restart()

    def _check_usable(self) -> None:
        if self._gang.failure:
            raise self._gang.failure
        if self._closed or self._progress.finished:
            state = "is closed" if self._closed else "has finished training"
            raise MusterError(f"this handler {state}, at step {self.total_runs}")
        if self._alone:
            self._progress.error = None  # the script caught it and has carried on

    def _step_failed(self, error: Exception) -> None:
        if is_end_of_data(error):
            return
        if self._alone:
            self._progress.failed(self.rank, describe(error))  # nobody is left behind, so it is not final
        else:
            self._share(error)

    def _on_notice(self, notice: Notice) -> None:
        self._progress.noticed(notice.detail)
        self._gang.give_notice(notice)

    @contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._share(error)
            raise

    def _share(self, error: BaseException) -> None:
        """Tells the other ranks. Raises an earlier failure of theirs, of which `error` is only a symptom."""
        earlier = self._gang.report_error(error)
        if self._progress.restart_reason:
            self._exit_for_restart()
        self._progress.failed(self.rank, describe(error))
        if earlier and earlier is not error:
            raise earlier from error

    def _exit_for_restart(self) -> NoReturn:
        progress = self._progress
        state = (
            "with nothing saved" if progress.saved_step is None else f"saved at step {progress.saved_step}"
        )
        logger.warning(
            "Rank %d exits to restart, %s: %s", self.rank, state, progress.restart_reason or progress.notice
        )
        self._signals.stop_launchers(self._restart_code)
        self._shut_down(exiting=True)
        self._exit(self._restart_code)

    def _exit(self, code: int) -> NoReturn:
        sys.exit(code)

    def _at_exit(self) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        uncaught = getattr(sys, "last_value", None)
        if uncaught is not None:
            self._gang.report_error(uncaught)
            self._progress.failed(self.rank, describe(uncaught))
        elif self._progress.error is None and self._signals.installed:
            # The script ran to its end. With a signal handler of its own, it may only be obeying that.
            self._gang.record_finish()
            self._progress.finish()
        self._shut_down(exiting=True)

    def _shut_down(self, *, exiting: bool) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        self._signals.close(exiting=exiting)
        if self._watcher:
            self._watcher.close()
        self._gang.leave()
        if self._reporter:
            self._reporter.close()


def _check_numbers(every: object, total_steps: object, keep: object, startup_timeout: object) -> None:
    periodic = (isinstance(every, int) and every > 0) or (
        isinstance(every, timedelta) and every > timedelta()
    )
    if every not in (None, "never") and not periodic:
        raise ValueError(f"checkpoint_every must be a number of steps, a timedelta or 'never', not {every!r}")
    if total_steps is not None and not (isinstance(total_steps, int) and total_steps >= 0):
        raise ValueError(f"total_steps must be a whole number, not {total_steps!r}")
    if not (isinstance(keep, int) and keep > 0):
        raise ValueError(f"keep must be 1 or more, not {keep!r}")
    if not (isinstance(startup_timeout, (int, float)) and startup_timeout > 0):
        raise ValueError(f"startup_timeout must be a positive number of seconds, not {startup_timeout!r}")


def checkpoint_root(given: str | os.PathLike[str] | None) -> Path:
    root = os.fspath(given or os.environ.get("MUSTER_CHECKPOINT_DIR", ""))
    if not root:
        raise ValueError("pass checkpoint_dir: outside Muster there is no MUSTER_CHECKPOINT_DIR")
    if "://" in root:
        raise ValueError(f"checkpoint_dir must be on a mounted file system, and {root} is a URL")
    return Path(root).expanduser().absolute()
