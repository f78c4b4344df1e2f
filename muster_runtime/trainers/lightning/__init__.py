"""Preemption for Lightning's Trainer, from either of its two packages.

The hook and the one-line form both hand each call of `fit` to a `Fit`.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any, Callable

from muster_runtime.errors import MusterError
from muster_runtime.trainers.lightning.fit import Fit
from muster_runtime.trainers.lightning.package import obstacle, why_unsupported
from muster_runtime.trainers.lightning.spawning import for_spawned_ranks, relaying_notices, spawns
from muster_runtime.trainers.overrides import overridden
from muster_runtime.trainers.session import Options, stand_aside
from muster_runtime.trainers.torch_random import RandomState

# The two packages' classes do not mix, so follow the one that the script has imported.
if "lightning" not in sys.modules and ("pytorch_lightning" in sys.modules or not find_spec("lightning")):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback


class PreemptionCallback(Callback):
    """Makes `trainer.fit()` save on notice, and resume from where it last saved."""

    def __init__(self, **options: Any) -> None:
        self.options = Options(**options)
        self._fit: Fit | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or Fit.is_serving(trainer) or not Fit.is_for(trainer):
            return
        if reason := why_unsupported(trainer) or obstacle(trainer):
            raise MusterError(f"this run cannot be made preemptible: {reason}")
        self._fit = Fit(trainer)
        self._fit.start(self.options)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._close(None)

    def _close(self, error: BaseException | None) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.close(error)


def hooked(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `fit` for a script that may have no line of ours."""
    if reason := why_unsupported(trainer):
        stand_aside(reason)
        return original(trainer, *args, **kwargs)
    in_rank: Callable[..., Any] = partial(_fit_in_rank, trainer, Options.for_hook())
    with ExitStack() as stack:
        if spawns(trainer):
            in_rank = for_spawned_ranks(in_rank)
            stack.enter_context(relaying_notices(trainer))
        stack.enter_context(overridden(trainer, _fit_impl=in_rank))
        return original(trainer, *args, **kwargs)


def _fit_in_rank(trainer: Any, options: Options, /, *args: Any, **kwargs: Any) -> Any:
    """Starts as soon as the ranks know their places: sooner than a callback can, and before data is split."""
    fit, set_up_environment = Fit(trainer), trainer.strategy.setup_environment

    def start() -> None:
        before = RandomState()
        set_up_environment()
        callback = next((each for each in trainer.callbacks if isinstance(each, PreemptionCallback)), None)
        if Fit.is_serving(trainer) or not Fit.is_for(trainer):
            return
        if not (reason := obstacle(trainer)):
            fit.start(callback.options if callback else options, before_environment=before)
        elif not callback:
            stand_aside(reason)

    with ExitStack() as stack:
        stack.push(lambda _kind, error, _traceback: fit.close(error))
        stack.enter_context(overridden(trainer.strategy, setup_environment=start))
        return type(trainer)._fit_impl(trainer, *args, **kwargs)
