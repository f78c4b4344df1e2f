"""Getting a job's directories, code and program ready on this host, with its own account's rights."""

import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from muster.agent.accounts import Account, acting_as, hand_over
from muster.agent.drivers.process import copies
from muster.agent.drivers.process.activation import on_this_host
from muster.agent.drivers.process.copies import Download
from muster.agent.drivers.process.program import JobFaultError, check_program
from muster.protocol import Preparation

# A job that is preempted often comes back soon, and need not download its code again.
KEEP_COPY_SECONDS = 600.0


@dataclass(frozen=True)
class Places:
    directory: Path
    checkpoints: Path
    output: Path


class Workspace:
    def __init__(self, work: Path, store: Path, download: Download, *, private: bool = False) -> None:
        self._work, self._store, self._download = work, store, download
        self._mode = 0o700 if private else 0o777
        self._guard = threading.Lock()
        self._locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._unused_since: dict[str, float] = {}
        work.mkdir(exist_ok=True)
        work.chmod(0o711)

    def prepare(
        self, preparation: Preparation, variables: Mapping[str, str], account: Account | None = None
    ) -> Places:
        # The checkpoints get a parent of their own, because TensorFlow writes beside them.
        kept = self._store / "jobs" / preparation.folder
        directory = (
            Path(preparation.workdir) if preparation.workdir else self._own_directory(preparation, account)
        )
        places = Places(directory, kept / "checkpoints", kept / "output")
        with acting_as(account):
            if not directory.is_dir():
                raise JobFaultError(f"its workdir {directory} does not exist there")
            kept.mkdir(self._mode, parents=True, exist_ok=True)
            places.checkpoints.mkdir(self._mode, exist_ok=True)
            places.output.mkdir(self._mode, exist_ok=True)
            for path in preparation.required_paths:
                if not on_this_host(path, variables, directory).exists():
                    raise JobFaultError(f"{path[:500]} does not exist there")
            # An environment changes the PATH, so then the supervisor checks.
            if preparation.program is not None and not preparation.environment:
                check_program(preparation.program, preparation.path or variables["PATH"], directory)
            if preparation.resume_from:
                _seed(places.checkpoints, self._store / "jobs" / preparation.resume_from / "checkpoints")
        return places

    def tidy(self, in_use: Callable[[], Collection[str]]) -> None:
        """Deletes copies of code that have long been unused, since a sweep leaves one for each member."""
        now = time.monotonic()
        unused = {path.name.removesuffix(copies.SUFFIX) for path in self._work.glob(f"*{copies.SUFFIX}")}
        self._unused_since = {
            folder: self._unused_since.get(folder, now) for folder in unused - set(in_use())
        }
        for folder, since in self._unused_since.items():
            with self._lock(folder), suppress(OSError):
                if now - since >= KEEP_COPY_SECONDS and folder not in in_use():
                    copies.tidy(self._work / folder, Account.owning(self._work / folder))

    def _own_directory(self, preparation: Preparation, account: Account | None) -> Path:
        """A job's replicas and attempts on this host share one directory, and what they write in it stays."""
        directory = self._work / preparation.folder
        with self._lock(preparation.folder):
            directory.mkdir(self._mode, exist_ok=True)
            hand_over(directory, account)
            if preparation.code and not copies.is_unpacked(directory):
                copies.unpack(preparation.code, directory, self._download, account)
        return directory

    def _lock(self, folder: str) -> threading.Lock:
        with self._guard:
            return self._locks.setdefault(folder, threading.Lock())


def _seed(checkpoints: Path, source: Path) -> None:
    """Copies another job's checkpoints, once. Links would let a script overwrite the originals."""
    if (done := checkpoints.with_name("resumed")).exists():
        return
    if not source.is_dir() or not any(source.iterdir()):
        raise JobFaultError(f"the job to resume from has no checkpoint in {source}")
    with tempfile.TemporaryDirectory(dir=checkpoints.parent, prefix=".copying-") as scratch:
        copy = shutil.copytree(source, Path(scratch, "checkpoints"), symlinks=True)
        if done.exists():  # the copy was so slow that a later attempt overtook it
            return
        for path in copy.iterdir():
            if not (checkpoints / path.name).exists():
                path.rename(checkpoints / path.name)
    done.touch()
