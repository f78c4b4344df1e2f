"""Preemption for Keras 3's `Model.fit`, on the TensorFlow, PyTorch and JAX backends."""

from __future__ import annotations

import inspect
import logging
import math
from functools import partial
from typing import Any, Callable, ClassVar

import keras

from muster_runtime.errors import MusterError
from muster_runtime.trainers.keras.declaration import total_steps
from muster_runtime.trainers.keras.fit import Fit
from muster_runtime.trainers.keras.run import Run
from muster_runtime.trainers.session import Options, stand_aside

logger = logging.getLogger(__name__)

# A loop of the script's own, as in reinforcement learning, may call `fit` for each batch.
SHORT_FIT_STEPS = 3


class PreemptionCallback(keras.callbacks.Callback):
    """Makes `model.fit()` save on notice, and resume from where it last saved.

    reread_earlier_epochs: with `steps_per_epoch`, whether to read through the finished epochs too.
    """

    def __init__(self, *, reread_earlier_epochs: bool = True, **options: Any) -> None:
        super().__init__()
        self._options = Options(**options)
        self._reread_earlier_epochs = reread_earlier_epochs

    def on_train_begin(self, logs: Any = None) -> None:
        fit = Fit.in_progress()
        fit.once_begun(partial(self._start, fit))

    def _start(self, fit: Fit) -> None:
        if reason := fit.why_inexact():
            logger.warning("This run will not resume exactly: %s", reason)
        run = Run(fit, self._options, self._reread_earlier_epochs)
        run.prepare()
        run.start()


class _Hook(keras.callbacks.Callback):
    """PreemptionCallback for a script that did not ask for it, and so must not be broken by it."""

    run: Run | None = None
    _told_of_short_fits: ClassVar[bool] = False

    def on_train_begin(self, logs: Any = None) -> None:
        try:
            fit = Fit.in_progress()
        except MusterError as error:
            stand_aside(str(error))
        else:
            fit.once_begun(partial(self._start, fit))

    def _start(self, fit: Fit) -> None:
        if (total_steps(fit, fit.initial_epoch) or math.inf) <= SHORT_FIT_STEPS:
            if not _Hook._told_of_short_fits:
                stand_aside(f"a fit() of up to {SHORT_FIT_STEPS} steps is quicker to repeat than to save")
            _Hook._told_of_short_fits = True
            return
        run = Run(fit, Options.for_hook())
        try:
            if not (reason := fit.why_left_alone() or fit.why_inexact()):
                run.prepare()
        except Exception as error:
            reason = f"its model, data or callbacks are of an unknown kind ({error!r})"
        if reason:
            stand_aside(reason)
        else:
            self.run = run
            run.start()


def hooked(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        call = inspect.signature(original).bind(model, *args, **kwargs)
    except TypeError:
        return original(model, *args, **kwargs)  # which says what is wrong in Keras's words
    given: Any = call.arguments.get("callbacks")
    is_list = isinstance(given, keras.callbacks.CallbackList)
    callbacks = given.callbacks if is_list else keras.tree.flatten(given or [])
    if any(isinstance(each, PreemptionCallback) for each in callbacks):
        return original(model, *args, **kwargs)

    callbacks.append(hook := _Hook())
    call.arguments["callbacks"] = given if is_list else callbacks
    try:
        return original(*call.args, **call.kwargs)
    except BaseException as error:
        if hook.run:
            hook.run.abandon(error)
        raise
    finally:
        callbacks.remove(hook)
