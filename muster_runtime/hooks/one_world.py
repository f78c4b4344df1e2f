"""Has a gang's replicas train as one world, and stops a trainer that would train apart from the others."""

from __future__ import annotations

import os
import sys

from muster_runtime.hooks.imports import ImportWatcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable

_USE_TORCHRUN = "start the script with a plain `torchrun SCRIPT`, under `--framework pytorch`"


def install() -> None:
    lightning = _Lightning()
    patches: dict[str, Callable[[ModuleType], None]] = {
        "transformers.training_args": _join_on_cpus,
        "transformers.trainer_callback": _check_hugging_face,
        "lightning.fabric.connector": lightning.serve_fabric,
        "lightning_fabric.connector": lightning.serve_fabric,
    }
    for package in ("lightning.pytorch", "pytorch_lightning"):
        patches[f"{package}.utilities.argparse"] = lightning.serve_subclasses
        patches[f"{package}.trainer.connectors.accelerator_connector"] = lightning.serve_trainer
        patches[f"{package}.loops.fit_loop"] = lightning.check_fit
    if _under_torchrun() and _number("GROUP_WORLD_SIZE", _replicas()) < _replicas():
        # Not at once, since one replica may well run a smaller torchrun in order to evaluate.
        patches["torch.optim.optimizer"] = _refuse_optimizers
    ImportWatcher(list(patches), lambda module: patches[module.__name__](module)).start()


class _Lightning:
    """Lightning trains alone unless it is told `num_nodes`, which scripts and their configs seldom follow."""

    def __init__(self) -> None:
        self._has_trainer = self._has_trained_as_one = False
        self._corrected_at: list[tuple[str, int]] | None = None

    def serve_subclasses(self, module: ModuleType) -> None:
        """A subclass of Trainer looks for variables under its own name, and misses PL_TRAINER_NUM_NODES."""

        def parse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            defaults = original(*args, **kwargs)
            if "PL_TRAINER_NUM_NODES" in os.environ:
                vars(defaults).setdefault("num_nodes", _replicas())
            return defaults

        _around(module, "_parse_env_variables", parse)

    def serve_trainer(self, module: ModuleType) -> None:
        _around(module._AcceleratorConnector, "__init__", self._connect)

    def serve_fabric(self, module: ModuleType) -> None:
        _around(module._Connector, "__init__", self._connect)

    def check_fit(self, module: ModuleType) -> None:
        def run(original: Callable[..., Any], loop: Any, *args: Any, **kwargs: Any) -> Any:
            nodes = min(loop.trainer.world_size, getattr(loop.trainer.strategy, "num_nodes", _replicas()))
            # A script that has spanned the gang by itself may mean a later, smaller fit, such as a probe.
            if nodes < _replicas() and not (self._has_trained_as_one and self._corrected_at is None):
                is_pytorch_job = "PL_TRAINER_NUM_NODES" in os.environ
                _refuse("Lightning", "give Trainer no num_nodes" if is_pytorch_job else _USE_TORCHRUN)
            self._has_trained_as_one = True
            return original(loop, *args, **kwargs)

        _around(module._FitLoop, "run", run)

    def _connect(self, original: Callable[..., Any], connector: Any, *args: Any, **kwargs: Any) -> None:
        is_first, self._has_trainer = not self._has_trainer, True
        # A later Trainer that is made elsewhere keeps its `num_nodes=1`: that is how one tests on rank 0.
        is_wrong = (
            "PL_TRAINER_NUM_NODES" in os.environ and kwargs.get("num_nodes", _replicas()) != _replicas()
        )
        if is_wrong and (is_first or _call_stack() == self._corrected_at):
            sys.stderr.write(f"muster: num_nodes is {_replicas()}, the job's number of replicas\n")
            kwargs["num_nodes"], self._corrected_at = _replicas(), _call_stack()
        original(connector, *args, **kwargs)
        is_only_process = not _under_torchrun() and os.environ.get("LOCAL_WORLD_SIZE") == "1"
        if len(connector._parallel_devices) > 1 and (is_only_process or "LOCAL_RANK" not in os.environ):
            # These would keep Lightning from starting a process for each device, or give them all one rank.
            for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "RANK"):
                os.environ.pop(name, None)


def _join_on_cpus(module: ModuleType) -> None:
    """With no GPU that torch can use, as on simulated ones, accelerate joins its peers only if told to."""

    def set_up(original: Callable[..., Any], arguments: Any) -> Any:
        torch = sys.modules.get("torch")
        if (
            torch
            and _number("WORLD_SIZE", 1) > 1
            and not getattr(torch, "accelerator", torch.cuda).is_available()
        ):
            os.environ["ACCELERATE_USE_CPU"] = "true"
        return original(arguments)

    _around(module.TrainingArguments, "__post_init__", set_up)


def _check_hugging_face(module: ModuleType) -> None:
    def begin(original: Callable[..., Any], handler: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
        if args.world_size < _replicas():
            _refuse("Trainer", _USE_TORCHRUN)
        return original(handler, args, *rest, **kwargs)

    _around(module.CallbackHandler, "on_train_begin", begin)


def _refuse_optimizers(module: ModuleType) -> None:
    spans = f"torchrun, which was told that it has {os.environ['GROUP_WORLD_SIZE']} node(s),"
    _around(module.Optimizer, "__init__", lambda *_, **__: _refuse(spans, _USE_TORCHRUN))


def _refuse(trainer: str, remedy: str) -> None:
    from muster_runtime.errors import MusterError

    raise MusterError(
        f"{trainer} would train apart from the rest of the job's {_replicas()} replicas; {remedy}. "
        "If they are meant to train apart, set MUSTER_ONE_WORLD=off."
    )


def _around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is called in place of the function, and is given that function first."""
    from functools import wraps

    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def _call_stack() -> list[tuple[str, int]]:
    """From the caller of the function that asks."""
    from traceback import walk_stack

    return [(frame.f_code.co_filename, line) for frame, line in walk_stack(sys._getframe(2))]


def _replicas() -> int:
    return _number("PL_TRAINER_NUM_NODES", _number("MUSTER_WORLD_SIZE", 1))


def _under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default
