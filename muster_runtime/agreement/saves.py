"""The host's work in each save, and its ruling on one that has failed."""

from __future__ import annotations

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Sequence

from muster_runtime.agreement.messages import Message
from muster_runtime.checkpoints.checksums import Piece, by_file
from muster_runtime.checkpoints.writer import CheckpointWriter

logger = logging.getLogger(__name__)

TRIES = 3
# How long a save that cannot be put off waits for a store that is full, read-only or away.
STORE_PATIENCE_SECONDS = 3600.0


class Saves:
    def __init__(self, writer: CheckpointWriter, root: Path, world_size: int) -> None:
        self._writer = writer
        self._root = root
        self._world_size = world_size
        self.required = False
        self.failures = 0  # since the last commit
        self.started_at = 0.0
        # When training went on, if that was before the commit.
        self.released_at: float | None = None
        self._step = 0
        self._facts: Message = {}
        self._sizes: dict[str, int] = {}
        self._pieces: list[Piece] = []
        self._tries = 0
        self._first_try_at = 0.0
        self._folder = ""

    @property
    def held_up_seconds(self) -> float:
        return (self.released_at or time.monotonic()) - self.started_at

    def begin(self, step: int, facts: Message, *, required: bool, again: bool) -> Message:
        self.started_at, self.released_at = time.monotonic(), None
        if not again:
            self._tries, self._first_try_at = 0, self.started_at
        self._step, self._facts, self.required = step, facts, required
        self._tries += 1
        self._folder = str(self._writer.begin(step).relative_to(self._root))
        return {"folder": self._folder}

    def survey(self) -> Message:
        self._sizes, self._pieces = self._writer.survey()
        return {"folder": self._folder, "pieces": self._pieces}

    def commit(self, sums: Sequence[int]) -> None:
        self._writer.commit(
            self._step,
            world_size=self._world_size,
            files=self._sizes,
            checksums=by_file(self._pieces, sums),
            save_seconds=self.held_up_seconds,
            facts=self._facts,
        )
        self.failures = 0

    def failed(self, fault: Message) -> float | None:
        """Clears the save away, and returns the seconds after which to try it again, if it is worth that."""
        self.failures += 1
        logger.warning(
            "The save of step %d failed on rank %d: %s", self._step, fault["rank"], fault["message"]
        )
        with suppress(OSError):
            self._writer.discard_unfinished()
        if fault["of_store"]:
            patient = time.monotonic() - self._first_try_at < STORE_PATIENCE_SECONDS
            return min(0.5 * 2.0 ** min(self._tries - 1, 8), 5.0) if patient else None
        return 0.1 * self._tries if self._tries < TRIES else None
