"""One attempt's right to add and remove a run's checkpoints.

A commit renames a marker out of the lease, and a removal renames into it. A new attempt removes the
old lease, so both fail for a superseded attempt, with no gap between a check and the act.
"""

from __future__ import annotations

import errno
import json
import logging
import re
import secrets
import shutil
import stat
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator
from urllib.parse import quote

from muster_runtime.checkpoints.checksums import Piece, pieces
from muster_runtime.checkpoints.files import contents, is_folder, sync
from muster_runtime.checkpoints.markers import FOLDER_NAME, marker_paths, passed_over_note, step_of
from muster_runtime.errors import SupersededError

logger = logging.getLogger(__name__)

LEASE_NAME = re.compile(r"\.writer-[0-9a-f]{8}-attempt-(?P<attempt>\d+)-job-(?P<job>.*)")


def _delete(paths: list[Path]) -> None:
    """Whatever is left behind goes when the next attempt removes the lease."""
    for path in paths:
        with suppress(OSError):
            if is_folder(path):
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()


class CheckpointWriter:
    def __init__(self, root: Path, *, job: str, attempt: int, keep: int) -> None:
        self.root = root
        self.job = job
        self._quoted_job = quote(job, safe="")
        self._attempt = attempt
        self._keep = keep
        self._folder = root  # that of the save in hand
        self._lease = root / f".writer-{secrets.token_hex(4)}-attempt-{attempt}-job-{self._quoted_job}"

    def take_over(self) -> None:
        """Fences every earlier writer off. Only then may the checkpoint to resume from be chosen."""
        # Made before looking: of two attempts that start together, at least one sees the other.
        self._lease.mkdir(parents=True)
        rivals = self._rivals()
        for path, name in rivals:
            if self.job and name["job"] == self._quoted_job and int(name["attempt"]) > self._attempt:
                shutil.rmtree(self._lease, ignore_errors=True)
                raise SupersededError(f"attempt {self._attempt} has been superseded by the holder of {path}")
        for path, _ in rivals:
            self._revoke(path)
        sync(self.root)

    def begin(self, step: int) -> Path:
        """Makes the folder that the ranks save into."""
        self.discard_unfinished()
        # A new name for each try, so that what a failed one still writes cannot land in it.
        directory = self.root / f"step-{step:09d}-{secrets.token_hex(4)}"
        self._folder = directory
        directory.mkdir()
        return directory

    def discard_unfinished(self) -> None:
        self.check_lease()
        names = {path.name for path in self.root.iterdir()}
        unmarked = [name for name in names if FOLDER_NAME.fullmatch(name) and f"{name}.json" not in names]
        self._discard([self.root / name for name in unmarked])

    def survey(self) -> tuple[dict[str, int], list[Piece]]:
        """The size of each file that the ranks have saved, and the pieces to be checksummed."""
        directory = self._folder
        with self._fenced():
            found = {str(path.relative_to(directory)): path.lstat() for path in contents(directory)}
        sizes = {name: each.st_size for name, each in found.items() if not stat.S_ISDIR(each.st_mode)}
        return sizes, pieces({name: sizes[name] for name in sizes if stat.S_ISREG(found[name].st_mode)})

    def commit(self, step: int, **marker: object) -> None:
        directory = self._folder
        with self._fenced():
            record = {"step": step, "job": self.job, "attempt": self._attempt, "time": time.time(), **marker}
            draft = self._lease / "marker.json"
            draft.write_text(json.dumps(record, indent=1, sort_keys=True))
            sync(draft)
            sync(self.root)  # the folder's name must reach the disk before the marker's
            draft.rename(directory.with_suffix(".json"))
        sync(self.root)
        try:
            self._prune(directory)
        except OSError as error:
            logger.warning("Cannot remove old checkpoints from %s: %s", self.root, error)

    def pass_over(self, marker: Path, reason: str) -> None:
        logger.warning("Passing over %s, which is kept: %s", marker.with_suffix(""), reason)
        with self._fenced():
            draft = self._lease / "note"
            draft.write_text(f"{reason}\n", errors="replace")
            draft.rename(passed_over_note(marker))

    def _prune(self, newest: Path) -> None:
        """Keeps it and the few before it. Another save of its own step is replaced."""
        others = [marker for marker in marker_paths(self.root) if marker.stem != newest.name]
        replaced = [marker for marker in others if step_of(marker) == step_of(newest)]
        older = [marker for marker in others if step_of(marker) < step_of(newest)]
        for marker in replaced + older[self._keep - 1 :]:
            self._discard([marker, marker.with_suffix("")])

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
            self.check_lease()
            raise

    def check_lease(self) -> None:
        """A lease with no other in its place was lost with the store, or deleted by the script."""
        if self._lease.exists():
            return
        if not self.root.exists():
            raise OSError(errno.ESTALE, "the checkpoint directory has gone", str(self.root))
        if self._rivals():
            raise SupersededError(f"a later attempt has taken over {self.root}, so this one may not save")
        self.take_over()

    def _rivals(self) -> list[tuple[Path, re.Match[str]]]:
        leases = (
            (path, LEASE_NAME.fullmatch(path.name)) for path in self.root.iterdir() if path != self._lease
        )
        return [(path, name) for path, name in leases if name]
