"""Preemption for Keras 3's `Model.fit`."""

from __future__ import annotations

import inspect
import pickle
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Callable, Iterator, Tuple

import keras

from muster_runtime.errors import CheckpointError, MusterError
from muster_runtime.trainers.overrides import overridden
from muster_runtime.trainers.session import Options, Session

STATE = "keras.pickle"
# What EarlyStopping, ModelCheckpoint and ReduceLROnPlateau learn as they go.
CALLBACK_STATE = ("best", "best_epoch", "best_weights", "cooldown_counter", "wait")

# The first and last batch of one call of the train function, and the iterator that they come from.
Execution = Tuple[int, int, Any]


@dataclass
class _State:
    epoch: int
    batch: int
    stopped_early: bool
    variables: list[Any]
    torch_random: Any
    callbacks: dict[str, dict[str, Any]]


class PreemptionCallback(keras.callbacks.Callback):
    """Makes `model.fit()` save on notice, and resume from where it last saved.

    A new attempt passes over the data up to the saved batch and trains on that again, which builds the
    model, the optimizer and the metrics. Only then is the saved state put in their place.

    reread_earlier_epochs: with `steps_per_epoch`, whether to read through the finished epochs too.
    """

    def __init__(self, *, reread_earlier_epochs: bool = True, **options: Any) -> None:
        super().__init__()
        self._options = Options(**options)
        self._reread_earlier_epochs = reread_earlier_epochs
        self._session: Session | None = None
        self._resuming: _State | None = None
        self._until_resumed = ExitStack()
        self._callbacks: dict[str, Any] = {}
        self._epoch = self._batch = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._session = self._options.start(self._save)
        if self._session is None:
            return
        fit = _locals_of_fit()
        self._callbacks = _by_name(fit["callbacks"].callbacks)
        if self._session.resume_from:
            self._resuming = state = pickle.loads((self._session.resume_from / STATE).read_bytes())
            data = fit["epoch_iterator"]
            self._pass_over_epochs(data, state.epoch - fit["initial_epoch"])
            rest_of_epoch = partial(self._from_batch, state.batch, data._enumerate_iterator)
            self._until_resumed.enter_context(overridden(data, _enumerate_iterator=rest_of_epoch))
            self._until_resumed.enter_context(overridden(self.model, _initial_epoch=state.epoch))
        self._session.handler.exit_if_noticed()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._session:
            self._session.unpause()  # not as evaluation ends, since ModelCheckpoint writes after that
            if not self._resuming:
                self._session.handler.begin_step()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batch = batch
        if self._resuming:
            self._restore(self._resuming)
        elif self._session:
            self._session.handler.end_step()

    def on_test_begin(self, logs: Any = None) -> None:
        if self._session:
            self._session.save_before_evaluation()
            self._session.pause()

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._session:
            self._session.handler.exit_if_noticed()

    def on_train_end(self, logs: Any = None) -> None:
        self._check_resumed()
        if self._session:
            self._session.unpause()
            self._session.handler.finish()
            self._session = None

    def _pass_over_epochs(self, data: Any, epochs: int) -> None:
        """Each epoch's order depends on how many iterators were made, and how far they were read."""
        for _ in range(epochs):
            if data.num_batches is None:
                next(data._enumerate_iterator())
                continue
            for execution in data._enumerate_iterator():
                if data.steps_per_epoch and self._reread_earlier_epochs:
                    self._discard(execution)

    def _from_batch(self, batch: int, executions: Callable[[], Iterator[Execution]]) -> Iterator[Execution]:
        for execution in executions():
            if execution[1] >= batch:
                yield execution
            elif not self._discard(execution):
                break
        self._check_resumed()

    def _check_resumed(self) -> None:
        if state := self._resuming:
            raise CheckpointError(
                f"the checkpoint is of batch {state.batch + 1} in epoch {state.epoch + 1}, which fit() "
                "never came to: the script has less data or fewer epochs than it had"
            )

    def _discard(self, execution: Execution) -> bool:
        """Reads an execution's batches, and returns whether there were any."""
        assert self._session
        self._session.handler.exit_if_noticed()
        first, last, iterator = execution
        return sum(1 for _ in islice(iterator, last - first + 1)) > 0

    def _variables(self) -> list[Any]:
        model = self.model
        return [*model.variables, *model.optimizer.variables, *model.metrics_variables]

    def _save(self, directory: Path) -> None:
        assert self._session
        state = _State(
            epoch=self._epoch,
            batch=self._batch,
            stopped_early=self.model.stop_training,
            # On every rank, since reading a distributed variable can be a collective.
            variables=[keras.ops.convert_to_numpy(variable) for variable in self._variables()],
            torch_random=_torch_random_state(),
            callbacks={
                name: {field: getattr(each, field) for field in CALLBACK_STATE if hasattr(each, field)}
                for name, each in self._callbacks.items()
            },
        )
        if self._session.handler.rank == 0:
            with (directory / STATE).open("wb") as file:
                pickle.dump(state, file, protocol=4)

    def _restore(self, state: _State) -> None:
        self._resuming = None
        self._until_resumed.close()
        variables = self._variables()
        if [tuple(each.shape) for each in variables] != [each.shape for each in state.variables]:
            raise CheckpointError("the checkpoint is of another model, optimizer or list of metrics")
        for variable, value in zip(variables, state.variables):
            variable.assign(value)
        for name, callback in self._callbacks.items():
            vars(callback).update(state.callbacks.get(name, {}))
        if state.torch_random:
            state.torch_random.restore()
        self.model.stop_training = state.stopped_early


def _torch_random_state() -> Any:
    """On PyTorch, dropout draws from the global generator and not from a variable of Keras's."""
    if keras.backend.backend() != "torch":
        return None
    from muster_runtime.trainers.torch_random import RandomState

    return RandomState()


def _by_name(callbacks: list[Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for callback in callbacks:
        name = type(callback).__name__
        while name in named:
            name += "+"
        named[name] = callback
    return named


def _locals_of_fit() -> dict[str, Any]:
    """Keras shows a callback neither the data nor the other callbacks, and resuming needs both."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "fit" and {"callbacks", "epoch_iterator"} <= set(frame.f_locals):
            return dict(frame.f_locals)
        frame = frame.f_back
    raise MusterError(f"PreemptionCallback needs the fit() of Keras 3, and this is Keras {keras.__version__}")
