"""Wraps a trainer's `train` or `fit`, and decides at each call whether to take part."""

from __future__ import annotations

import inspect
import signal
import threading
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any, Callable

import muster_runtime
from muster_runtime.environment import notice_signal
from muster_runtime.runs.identity import is_users_file


def wrap(module: ModuleType, class_name: str, method: str, adapter: str | None) -> None:
    """The base class is changed, so that subclasses which call `super()` are served too."""
    trainer_class = getattr(module, class_name)
    original = getattr(trainer_class, method)

    @wraps(original)
    def train(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        hooked = _choose(adapter)
        return hooked(original, trainer, *args, **kwargs) if hooked else original(trainer, *args, **kwargs)

    setattr(trainer_class, method, train)


def _choose(adapter: str | None) -> Callable[..., Any] | None:
    from muster_runtime.handler import WorkerPreemptionHandler
    from muster_runtime.trainers.session import stand_aside

    if "WorkerPreemptionHandler" in vars(muster_runtime):
        return None  # the script has imported it, and may build one in a callback of its own
    if WorkerPreemptionHandler.is_training():
        return None  # a small fit inside another run
    if _has_own_notice_handler():
        stand_aside(
            f"the script has its own handler for {notice_signal().name}, and is left to save by itself"
        )
    elif threading.current_thread() is not threading.main_thread():
        stand_aside("it trains outside the main thread, where no notice can be caught")
    elif adapter is None:
        stand_aside("Keras 2 is not supported; Keras 3.6 and later are")
    else:
        try:
            hooked: Callable[..., Any] = import_module(f"muster_runtime.trainers.{adapter}").hooked
            return hooked
        except Exception as error:
            stand_aside(f"this version of the trainer is not supported ({error!r})")
    return None


def _has_own_notice_handler() -> bool:
    """Trackers and frameworks catch the signal too, but only to tidy up."""
    handler: Any = signal.getsignal(notice_signal())
    while isinstance(handler, partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = type(handler).__call__
    code = getattr(handler, "__code__", None)
    return code is not None and is_users_file(code.co_filename)
