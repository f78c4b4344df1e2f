"""The checkpoint directory: what counts as a checkpoint, and who may add or remove one.

    step-000000120-5f3a9c1e/          what the ranks saved
    step-000000120-5f3a9c1e.json      its marker; without one the folder is nothing
    .writer-5f3a9c1e-attempt-3-job-7/ the lease of the attempt that may write

A commit renames a marker out of the lease, and a removal renames into it. A new attempt removes the
old lease, so both fail for a superseded attempt, with no gap between a check and the act.
"""

from __future__ import annotations

import errno
import json
import logging
import os
import re
import secrets
import shutil
import stat
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator
from urllib.parse import quote

from muster_runtime.errors import CheckpointError, SupersededError

logger = logging.getLogger(__name__)

FOLDER_NAME = re.compile(r"step-(?P<step>\d{9,})-(?P<writer>[0-9a-f]{8})")
LEASE_NAME = re.compile(r"\.writer-[0-9a-f]{8}-attempt-(?P<attempt>\d+)-job-(?P<job>.*)")


@dataclass(frozen=True)
class Checkpoint:
    directory: Path
    step: int
    world_size: int


def latest_checkpoint(root: str | os.PathLike[str]) -> Checkpoint | None:
    """The newest complete checkpoint under `root`. Raises if there were some and none is whole."""
    faults = []
    for marker in _markers(Path(root)):
        try:
            return _verify(marker)
        except CheckpointError as fault:
            logger.warning("Passing over a damaged checkpoint: %s", fault)
            faults.append(str(fault))
    if faults:
        raise CheckpointError(
            f"every checkpoint in {root} is damaged ({'; '.join(faults)}). "
            "Repair one, or delete them to train from the start"
        )
    return None


def _markers(root: Path) -> list[Path]:
    """Newest first."""
    found = []
    with suppress(FileNotFoundError):
        for path in root.iterdir():
            if path.suffix == ".json" and (name := FOLDER_NAME.fullmatch(path.stem)):
                found.append((int(name["step"]), path))
    return [path for _, path in sorted(found, reverse=True)]


def _verify(marker: Path) -> Checkpoint:
    """Other I/O errors pass through: storage that is merely unwell must not roll training back."""
    directory = marker.with_suffix("")
    try:
        record = json.loads(marker.read_bytes())
        checkpoint = Checkpoint(directory, int(record["step"]), int(record["world_size"]))
        directory.stat()
        for name, size in record["files"].items():
            if (found := (directory / name).lstat().st_size) != size:
                raise CheckpointError(f"{directory / name} has {found} bytes, but {size} were saved")
    except FileNotFoundError as error:
        raise CheckpointError(f"{error.filename} is missing") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise CheckpointError(f"{marker} is not a checkpoint marker") from None
    return checkpoint


def sync_tree(directory: Path) -> None:
    """Puts what this machine has written under `directory` on disk."""
    for path in _contents(directory):
        mode = path.lstat().st_mode
        if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
            _sync(path)
    _sync(directory)


def _contents(directory: Path) -> Iterator[Path]:
    """Unlike `rglob`, this does not pass over a folder that it cannot read."""
    for path in directory.iterdir():
        yield path
        if _is_folder(path):
            yield from _contents(path)


def _is_folder(path: Path) -> bool:
    return stat.S_ISDIR(path.lstat().st_mode)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _delete(paths: list[Path]) -> None:
    """Whatever is left behind goes when the next attempt removes the lease."""
    for path in paths:
        with suppress(OSError):
            if _is_folder(path):
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()


class CheckpointWriter:
    """One attempt's right to commit checkpoints and to remove old ones."""

    def __init__(self, root: Path, *, job: str, attempt: int, keep: int) -> None:
        self._root = root
        self._job = quote(job, safe="")
        self._attempt = attempt
        self._keep = keep
        self._id = secrets.token_hex(4)
        self._lease = root / f".writer-{self._id}-attempt-{attempt}-job-{self._job}"

    def take_over(self) -> Checkpoint | None:
        """Fences every earlier writer off, and only then chooses the checkpoint to resume from."""
        # Made before looking: of two attempts that start together, at least one sees the other.
        self._lease.mkdir(parents=True)
        rivals = [
            (path, name)
            for path in self._root.iterdir()
            if path != self._lease and (name := LEASE_NAME.fullmatch(path.name))
        ]
        for path, name in rivals:
            if self._job and name["job"] == self._job and int(name["attempt"]) > self._attempt:
                shutil.rmtree(self._lease, ignore_errors=True)
                raise SupersededError(f"attempt {self._attempt} has been superseded by the holder of {path}")
        for path, _ in rivals:
            self._revoke(path)
        checkpoint = latest_checkpoint(self._root)
        _sync(self._root)
        return checkpoint

    def begin(self, step: int) -> Path:
        """Makes the folder that the ranks save into, after clearing away saves that were cut short."""
        self._check_lease()
        names = {path.name for path in self._root.iterdir()}
        unmarked = [name for name in names if FOLDER_NAME.fullmatch(name) and f"{name}.json" not in names]
        self._discard([self._root / name for name in unmarked])
        directory = self._directory(step)
        directory.mkdir()
        return directory

    def commit(self, step: int, world_size: int) -> None:
        directory = self._directory(step)
        with self._fenced():
            record = {
                "step": step,
                "world_size": world_size,
                "attempt": self._attempt,
                "time": time.time(),
                "files": {
                    str(path.relative_to(directory)): path.lstat().st_size
                    for path in _contents(directory)
                    if not _is_folder(path)
                },
            }
            draft = self._lease / "marker.json"
            draft.write_text(json.dumps(record, indent=1, sort_keys=True))
            _sync(draft)
            _sync(self._root)  # the folder's name must reach the disk before the marker's
            draft.rename(directory.with_suffix(".json"))
        _sync(self._root)
        try:
            self._prune(step)
        except OSError as error:
            logger.warning("Cannot remove old checkpoints from %s: %s", self._root, error)

    def _prune(self, newest_step: int) -> None:
        # A marker beyond this step belongs to a damaged checkpoint, and must not push out a whole one.
        newest = self._directory(newest_step).with_suffix(".json")
        markers = _markers(self._root)
        for marker in markers[markers.index(newest) + self._keep :] if newest in markers else []:
            self._discard([marker, marker.with_suffix("")])

    def _directory(self, step: int) -> Path:
        return self._root / f"step-{step:09d}-{self._id}"

    def _revoke(self, lease: Path) -> None:
        """Moving a lease is not enough: a rename that has looked it up already would still succeed.

        An NFS client may remember that lookup for a minute. Only a removed folder refuses everyone.
        """
        seized = self._seize(lease)
        while seized:
            self._discard(list(seized.iterdir()))
            try:
                seized.rmdir()
                return
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise

    def _discard(self, paths: list[Path]) -> None:
        if trash := [seized for path in paths if (seized := self._seize(path))]:
            # Deleting gigabytes can be slow, so training does not wait for it. The interpreter does.
            threading.Thread(target=_delete, args=(trash,), name="muster-prune", daemon=False).start()

    def _seize(self, path: Path) -> Path | None:
        """Moves `path` into the lease, unless it has gone already."""
        with suppress(FileNotFoundError), self._fenced():
            return path.rename(self._lease / f"trash-{secrets.token_hex(8)}")
        return None

    @contextmanager
    def _fenced(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self._check_lease()
            raise

    def _check_lease(self) -> None:
        if not self._lease.exists():
            raise SupersededError(f"a later attempt has taken over {self._root}, so this one may not save")
