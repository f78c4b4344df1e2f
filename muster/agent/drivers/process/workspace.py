"""Getting a job's directories, code and program ready on this host."""

import hashlib
import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from muster import archive
from muster.agent.drivers.process.activation import on_this_host
from muster.agent.drivers.process.program import JobFaultError, check_program
from muster.errors import MusterError
from muster.protocol import Preparation

Download = Callable[[str, Path], None]


@dataclass(frozen=True)
class Places:
    directory: Path
    checkpoints: Path
    output: Path


class Workspace:
    def __init__(self, work: Path, store: Path, download: Download) -> None:
        self._work, self._store, self._download = work, store, download
        self._guard = threading.Lock()
        self._unpacking: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def prepare(self, preparation: Preparation, variables: Mapping[str, str]) -> Places:
        # The checkpoints get a parent of their own, because TensorFlow writes beside them.
        kept = self._store / "jobs" / preparation.folder
        places = Places(self._directory(preparation), kept / "checkpoints", kept / "output")
        places.checkpoints.mkdir(parents=True, exist_ok=True)
        places.output.mkdir(exist_ok=True)
        for path in preparation.required_paths:
            if not on_this_host(path, variables, places.directory).exists():
                raise JobFaultError(f"{path[:500]} does not exist there")
        # An environment changes the PATH, so then the supervisor checks.
        if preparation.program is not None and not preparation.environment:
            check_program(preparation.program, preparation.path or variables["PATH"], places.directory)
        if preparation.resume_from:
            _seed(places.checkpoints, self._store / "jobs" / preparation.resume_from / "checkpoints")
        return places

    def _directory(self, preparation: Preparation) -> Path:
        if preparation.workdir:
            if not Path(preparation.workdir).is_dir():
                raise JobFaultError(f"its workdir {preparation.workdir} does not exist there")
            return Path(preparation.workdir)
        # A job's replicas and attempts on this host share one directory, and what they write in it stays.
        directory = self._work / preparation.folder
        with self._guard:
            unpacking = self._unpacking.setdefault(preparation.folder, threading.Lock())
        with unpacking:
            if preparation.code and not directory.exists():
                self._unpack(preparation.code, directory)
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    def _unpack(self, digest: str, directory: Path) -> None:
        self._work.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._work, prefix=".unpacking-") as scratch:
            packed, unpacked = Path(scratch, "code.tar.gz"), Path(scratch, "code")
            self._download(digest, packed)
            with packed.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                    raise MusterError("its code was damaged on the way")
            try:
                archive.unpack(packed, unpacked)
            except archive.BadArchiveError as error:
                raise JobFaultError(str(error).rstrip(".")) from None
            unpacked.rename(directory)
        unpacked_mark(directory).touch()


def unpacked_mark(directory: Path) -> Path:
    """Whatever in the directory is newer than this, the job wrote."""
    return directory.with_name(f"{directory.name}.unpacked")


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
