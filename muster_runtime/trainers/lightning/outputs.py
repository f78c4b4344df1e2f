"""The files that Lightning writes for the script: its loggers' folders, and ModelCheckpoint's best model."""

from __future__ import annotations

import csv
import filecmp
import os
import shutil
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator

from muster_runtime.environment import in_muster
from muster_runtime.trainers.lightning.package import is_built_in
from muster_runtime.trainers.overrides import overridden
from muster_runtime.trainers.session import Session

# What ModelCheckpoint goes by, and leaves out of its state.
UNSAVED = (
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
    "current_score",
)


def versions(trainer: Any) -> list[int | str | None]:
    return [each.version if _has_folder(each) else None for each in trainer.loggers]


def reuse_versions(trainer: Any, saved: list[int | str | None]) -> None:
    """Otherwise each attempt would log to a new `version_N`, and keep its models there."""
    for logger, version in zip(trainer.loggers, saved):
        # Once it has a version, the script may have built paths from it.
        if version is not None and _has_folder(logger) and logger._version is None:
            logger._version = version
            if trainer.is_global_zero and is_built_in(logger, "CSVLogger"):
                # The checkpoint has a copy. Lightning 2.2 fails on a file with columns that it has not seen.
                Path(logger.log_dir, "metrics.csv").unlink(missing_ok=True)


def save(trainer: Any, directory: Path) -> None:
    """Copies what a later step may delete or add to, or another host may lack."""
    for number, callback in _model_checkpoints(trainer):
        best = Path(callback.best_model_path)
        if callback.monitor and best.is_file():
            shutil.copyfile(best, directory / f"best-{number}.ckpt")
    for number, writer in _csv_writers(trainer):
        writer.save()
        if Path(writer.metrics_file_path).is_file():
            shutil.copyfile(writer.metrics_file_path, directory / f"metrics-{number}.csv")


def state(trainer: Any) -> dict[int, dict[str, Any]]:
    return {
        number: {**callback.state_dict(), **{name: getattr(callback, name, None) for name in UNSAVED}}
        for number, callback in _model_checkpoints(trainer)
    }


def restore(trainer: Any, directory: Path, saved: dict[int, dict[str, Any]]) -> None:
    for number, callback in _model_checkpoints(trainer):
        if number not in saved or saved[number]["monitor"] != callback.monitor:
            continue
        # Lightning forgets the best models if their folder has changed, as it may with the host.
        moved = _moved(saved[number], str(saved[number]["dirpath"]), str(callback.dirpath))
        vars(callback).update({name: value for name, value in moved.items() if hasattr(callback, name)})
        if trainer.is_global_zero:
            _put_back(directory / f"best-{number}.ckpt", Path(callback.best_model_path))
    for number, writer in _csv_writers(trainer):
        if _put_back(directory / f"metrics-{number}.csv", Path(writer.metrics_file_path)):
            with Path(writer.metrics_file_path).open(newline="") as file:
                writer.metrics_keys = next(csv.reader(file), [])


class Journal:
    """Lists the files that ModelCheckpoint makes, so that those of steps which were lost can be removed.

    Left in place, they would take the names of their successors, and `last.ckpt` would stay stale.
    """

    def __init__(self, trainer: Any, session: Session, overrides: ExitStack) -> None:
        self._path = session.folder / f".lightning-files-{os.environ.get('MUSTER_JOB')}"
        self._active = trainer.is_global_zero and in_muster()
        for _, callback in _model_checkpoints(trainer) if self._active else ():
            for name in ("_save_checkpoint", "_link_checkpoint"):
                if hasattr(callback, name):
                    overrides.enter_context(
                        overridden(callback, **{name: partial(self._note, getattr(callback, name))})
                    )

    def __len__(self) -> int:
        return len(self._entries())

    def undo_after(self, count: int) -> None:
        if lost := (entries := self._entries())[count:]:
            with suppress(OSError):
                for path in lost:
                    Path(path).unlink(missing_ok=True)
                self._path.write_text("".join(f"{path}\0" for path in entries[:count]))

    def _entries(self) -> list[str]:
        return self._path.read_text().split("\0")[:-1] if self._active and self._path.exists() else []

    def _note(self, write: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        path = os.fspath([*args, *kwargs.values()][-1])
        if "://" not in path and not os.path.lexists(path):
            with suppress(OSError), self._path.open("a") as file:
                file.write(f"{Path(path).absolute()}\0")
        write(*args, **kwargs)


def _has_folder(logger: Any) -> bool:
    return is_built_in(logger, "CSVLogger", "TensorBoardLogger")


def _model_checkpoints(trainer: Any) -> Iterator[tuple[int, Any]]:
    return enumerate(each for each in trainer.callbacks if is_built_in(each, "ModelCheckpoint"))


def _csv_writers(trainer: Any) -> Iterator[tuple[int, Any]]:
    for number, logger in enumerate(trainer.loggers):
        if trainer.is_global_zero and is_built_in(logger, "CSVLogger") and "://" not in logger.log_dir:
            yield number, logger.experiment


def _moved(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(item, old, new) for key, item in value.items()}
    inside = isinstance(value, str) and (value == old or value.startswith(f"{old}/"))
    return new + value[len(old) :] if inside else value


def _put_back(copy: Path, place: Path) -> bool:
    if not copy.is_file():
        return False
    if not (place.is_file() and filecmp.cmp(copy, place, shallow=False)):
        place.parent.mkdir(parents=True, exist_ok=True)
        unfinished = place.with_name(f".{place.name}.partial")
        shutil.copyfile(copy, unfinished)
        unfinished.replace(place)
    return True
