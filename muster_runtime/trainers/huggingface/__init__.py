"""Preemption and resizing for Hugging Face's Trainer.

Trainer's own loop always runs, and always believes that it has the size at which the run began. These
modules stand in for a few of its methods during one call of `train`.
"""

from __future__ import annotations

from functools import partial, wraps
from typing import Any, Callable

from transformers import Trainer

from muster_runtime.errors import MusterError
from muster_runtime.trainers.huggingface.run import Run
from muster_runtime.trainers.huggingface.support import why_not_resumable, why_unsupported
from muster_runtime.trainers.session import Options, stand_aside


def make_preemptible(trainer: Trainer, **options: Any) -> None:
    """Makes `trainer.train()` save on notice, and resume from where it last saved."""
    if not isinstance(trainer, Trainer):
        raise TypeError(f"make_preemptible takes a transformers.Trainer, not {trainer!r}")
    if _is_preemptible(trainer):
        raise ValueError("make_preemptible has been called on this trainer already")
    if reason := why_unsupported(trainer):
        raise MusterError(f"this trainer cannot be made preemptible: {reason}")
    chosen, train = Options(**options), trainer.train

    @wraps(train)
    def train_preemptibly(*args: Any, **kwargs: Any) -> Any:
        return _train(trainer, train, chosen, args, kwargs)

    vars(train_preemptibly)["preemptible"] = True
    trainer.train = train_preemptibly


def hooked(original: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `Trainer.train` in a script that has no line of ours."""
    if _is_preemptible(trainer):
        return original(trainer, *args, **kwargs)
    return _train(trainer, partial(original, trainer), Options.for_hook(), args, kwargs)


def _is_preemptible(trainer: Trainer) -> bool:
    return getattr(trainer.train, "preemptible", False)


def _train(
    trainer: Trainer,
    train: Callable[..., Any],
    options: Options,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    trial = args[1] if len(args) > 1 else kwargs.get("trial")
    if reason := why_unsupported(trainer) or why_not_resumable(trainer, trial):
        stand_aside(reason)
        return train(*args, **kwargs)

    def train_from(checkpoint: str | None) -> Any:
        """Ours is newer than any checkpoint that the script names."""
        if checkpoint is None:
            return train(*args, **kwargs)
        if "resume_from_checkpoint" in kwargs:
            return train(*args, **{**kwargs, "resume_from_checkpoint": checkpoint})
        return train(checkpoint, *args[1:], **kwargs)

    return Run(trainer).train(options, train_from)
