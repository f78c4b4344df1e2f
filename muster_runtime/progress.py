"""What this process has done so far, and the file through which its agent learns of it."""

from __future__ import annotations

import json
import logging
import os
import threading
import time
from collections import deque
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

from muster_runtime.errors import MusterError

logger = logging.getLogger(__name__)

REPORT_VERSION = 1
REPORT_SECONDS = 1.0
RECENT_STEPS = 64


class Progress:
    """Times are `time.monotonic()`. `news` is set by whatever the agent should hear of at once."""

    def __init__(self, rank: int) -> None:
        self.news = threading.Event()
        self.rank = rank
        self.step = 0
        self.resumed_step = 0
        self.saved_step: int | None = None
        self.finished = False
        self.notice: str | None = None
        self.error: dict[str, Any] | None = None
        self._interruption: str | None = None
        self._active_at = time.monotonic()
        self._notice_at: float | None = None
        self._saved_at: float | None = None
        self._save_seconds: float | None = None
        self._saving_seconds = 0.0
        self._training_seconds = 0.0
        self._saved_training_seconds = 0.0
        # A step is timed from the end of the one before, so that the loop's own work is included.
        self._lap_started_at: float | None = None
        self._lap_paused_seconds = 0.0
        self._laps: deque[float] = deque(maxlen=RECENT_STEPS)

    @property
    def slowest_recent_step(self) -> float:
        return max(self._laps, default=0.0)

    @property
    def is_saved(self) -> bool:
        return self.step in (self.saved_step, self.resumed_step)

    def restored(self, step: int) -> None:
        self.step = self.resumed_step = step
        self._active_at = time.monotonic()
        self.news.set()

    def step_started(self) -> None:
        if self._lap_started_at is None:
            self._lap_started_at = time.monotonic()
            self._lap_paused_seconds = 0.0

    def step_completed(self) -> None:
        if self._lap_started_at is None:
            raise MusterError("no step has begun: call begin_step() before end_step()")
        now = time.monotonic()
        lap = now - self._lap_started_at
        self._training_seconds += lap
        self._laps.append(lap - self._lap_paused_seconds)
        self._lap_started_at = self._active_at = now
        self._lap_paused_seconds = 0.0
        self.step += 1
        if self.step == self.resumed_step + 1:
            self.news.set()

    @contextmanager
    def saving(self) -> Iterator[None]:
        started_at = time.monotonic()
        with self._interrupted_by("saving"):
            try:
                yield
            finally:
                seconds = time.monotonic() - started_at
                self._saving_seconds += seconds
                self._save_seconds = max(seconds, self._save_seconds or 0.0)
                if self._lap_started_at is not None:
                    self._lap_started_at += seconds

    def committed(self) -> None:
        self._saved_at = time.monotonic()
        self._saved_training_seconds = self._training_seconds
        self.saved_step = self.step

    @contextmanager
    def paused(self) -> Iterator[None]:
        # Set, not added to, so that pauses may nest and may contain saves.
        started_at, paused, saving = time.monotonic(), self._lap_paused_seconds, self._saving_seconds
        step = self.step
        with self._interrupted_by("paused"):
            try:
                yield
            finally:
                if self.step == step:
                    seconds = time.monotonic() - started_at - (self._saving_seconds - saving)
                    self._lap_paused_seconds = paused + seconds

    @contextmanager
    def _interrupted_by(self, phase: str) -> Iterator[None]:
        outer, self._interruption = self._interruption, phase
        self.news.set()
        try:
            yield
        finally:
            self._active_at = time.monotonic()
            self._interruption = outer
            self.news.set()

    def noticed(self, source: str) -> None:
        if self.notice is None:
            self._notice_at, self.notice = time.monotonic(), source
            self.news.set()

    def failed(self, rank: int, message: str) -> None:
        if self.error is None:
            self.error = {"rank": rank, "message": message}
            self.news.set()

    def finish(self) -> None:
        self.finished = True
        self.news.set()

    def report(self) -> dict[str, Any]:
        laps = sorted(self._laps)
        return {
            "version": REPORT_VERSION,
            "rank": self.rank,
            "pid": os.getpid(),
            "phase": "finished"
            if self.finished
            else self._interruption or ("training" if laps else "starting"),
            "step": self.step,
            "resumed_step": self.resumed_step,
            "saved_step": self.saved_step,
            "step_seconds": laps[len(laps) // 2] if laps else None,
            "save_seconds": self._save_seconds,
            "training_seconds": self._training_seconds,
            "saved_training_seconds": self._saved_training_seconds,
            "saving_seconds": self._saving_seconds,
            "active_at": self._active_at,
            "saved_at": self._saved_at,
            "notice_at": self._notice_at,
            "notice": self.notice,
            "error": self.error,
        }


class Reporter:
    """Keeps `<rank>.json` up to date from a thread, so that a slow or full disk never touches training."""

    def __init__(self, progress: Progress, directory: Path) -> None:
        self._progress = progress
        self._path = directory / f"{progress.rank}.json"
        self._draft = directory / f".{progress.rank}-{os.getpid()}.draft"
        self._written: dict[str, Any] | None = None
        self._failing = False
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="muster-report", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Writes the last report."""
        self._closing = True
        self._progress.news.set()
        self._thread.join(5)

    def _run(self) -> None:
        while not self._closing:
            self._write()
            self._progress.news.wait(REPORT_SECONDS)
            self._progress.news.clear()
        self._write()

    def _write(self) -> None:
        report = self._progress.report()
        if report == self._written:
            return
        try:
            self._draft.write_text(json.dumps(report))
            self._draft.replace(self._path)
        except OSError as error:
            if not self._failing:
                logger.warning("Cannot report progress to the agent: %s", error)
            self._failing = True
        else:
            self._written, self._failing = report, False
