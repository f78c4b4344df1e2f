"""One call of a trainer's `train` or `fit` under a handler: what the callbacks have in common."""

from __future__ import annotations

import json
import logging
import os
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Callable, ClassVar, Mapping, NoReturn, Sequence

from muster_runtime.environment import number_from_environment, under_torchrun
from muster_runtime.errors import AgreementError
from muster_runtime.handler import WorkerPreemptionHandler, checkpoint_root
from muster_runtime.termination import TerminationConfig

logger = logging.getLogger(__name__)

HANDLER_OPTIONS = ("checkpoint_dir", "checkpoint_every", "keep", "termination_config", "startup_timeout")


def stand_aside(reason: str) -> None:
    logger.warning("Muster will not save or resume this run: %s", reason)


class Options:
    """What a callback was given: `save_before_evaluation`, and the handler's own arguments."""

    def __init__(self, save_before_evaluation: bool = True, **handler_options: Any) -> None:
        if unknown := sorted(set(handler_options) - set(HANDLER_OPTIONS)):
            known = ", ".join((*HANDLER_OPTIONS, "save_before_evaluation"))
            raise TypeError(f"unknown option {unknown[0]!r}; the options are {known}")
        self.save_before_evaluation = save_before_evaluation
        self.checkpoint_dir = handler_options.pop("checkpoint_dir", None)
        self.for_handler = handler_options

    @classmethod
    def for_hook(cls) -> Options:
        return cls()

    def start(
        self, save: Callable[[Path], object], rank: int | None = None, world_size: int | None = None
    ) -> Session | None:
        """With nowhere to save there is no session, so that the same script also runs on a laptop."""
        if not (self.checkpoint_dir or os.environ.get("MUSTER_CHECKPOINT_DIR")):
            logger.warning("This run will not survive preemption: outside Muster, pass checkpoint_dir")
            return None
        if world_size is not None:
            _check_one_world(world_size)
        return Session(self, save, rank, world_size)


class Session:
    """`resume_from` is the checkpoint that the ranks have agreed on, for the trainer to load."""

    _started: ClassVar[Counter[Path]] = Counter()
    _latest: ClassVar[Session | None] = None

    def __init__(
        self, options: Options, save: Callable[[Path], object], rank: int | None, world_size: int | None
    ) -> None:
        if Session._latest:
            Session._latest._make_way()
        self.resume_from: Path | None = None
        self.notes: dict[str, Any] = {}
        self.inherited = False
        self.fixed_batch = os.environ.get("MUSTER_FIXED_BATCH") != "off"
        self._save = save
        self._options = options
        self._pause = ExitStack()
        self.handler = WorkerPreemptionHandler(
            save=self._save_with_notes,
            restore=self._note_checkpoint,
            checkpoint_dir=self._own_directory(),
            rank=rank,
            world_size=world_size,
            **options.for_handler,
        )
        Session._latest = self

    def declare(
        self,
        *,
        settings: Mapping[str, Any] | None = None,
        data: Mapping[str, str | None] | None = None,
        total_steps: int | None = None,
        sizes: Sequence[int] | None = None,
        size_reason: str | None = None,
    ) -> None:
        if self.resume_from and self.fixed_batch and sizes and self.handler.world_size not in sizes:
            self.go_back(size_reason or "")

    def go_back(self, reason: str) -> NoReturn:
        logger.warning("Going back to the old size: %s", reason)
        self.handler._exit_for_restart()

    def restored(self) -> None:
        pass

    def failed(self, error: BaseException) -> None:
        self.handler.close()

    def record_metrics(self, metrics: Mapping[str, Any]) -> None:
        pass

    def _save_with_notes(self, directory: Path) -> None:
        self._save(directory)
        if self.handler.rank == 0:
            (directory / ".notes").write_text(json.dumps(self.notes))

    def save_before_evaluation(self) -> None:
        if self._options.save_before_evaluation:
            self.handler.checkpoint()

    def pause(self) -> None:
        self._pause.enter_context(self.handler.paused())

    def unpause(self) -> None:
        self._pause.close()

    def _note_checkpoint(self, directory: Path) -> None:
        self.resume_from = directory
        self.inherited = not (directory / ".notes").exists()
        self.notes = {} if self.inherited else json.loads((directory / ".notes").read_text())

    def _own_directory(self) -> Path:
        """A script that trains twice, as in fine-tuning, must not resume one run from the other."""
        root = checkpoint_root(self._options.checkpoint_dir)
        self._started[root] += 1
        return root if self._started[root] == 1 else root / f"run-{self._started[root]}"

    def _make_way(self) -> None:
        """A notice that came after this run had finished is not repeated, so it is obeyed here."""
        self.handler.close()
        if self.handler.noticed:
            config = self._options.for_handler.get("termination_config") or TerminationConfig()
            sys.exit(config.restart_code)


def _check_one_world(world_size: int) -> None:
    replicas = number_from_environment("MUSTER_TRAINERS", int, 1)
    if world_size < replicas and not under_torchrun():
        raise AgreementError(
            f"the job has {replicas} replicas, but the trainer's world size is {world_size}, so they would "
            "train apart. Check that the job's framework is pytorch, and that the script sets no size"
        )
