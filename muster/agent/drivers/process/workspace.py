"""Getting a job's directories, code and program ready on this host."""

import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from muster import archive
from muster.errors import MusterError
from muster.protocol import Preparation

Download = Callable[[str, Path], None]


class JobFaultError(Exception):
    """The job cannot start, and trying again would not help."""

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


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

    def prepare(self, preparation: Preparation, default_path: str) -> Places:
        # The checkpoints get a parent of their own, because TensorFlow writes beside them.
        kept = self._store / "jobs" / preparation.folder
        places = Places(self._directory(preparation), kept / "checkpoints", kept / "output")
        places.checkpoints.mkdir(parents=True, exist_ok=True)
        places.output.mkdir(exist_ok=True)
        if preparation.program is not None:
            _check_program(preparation.program, preparation.path or default_path, places.directory)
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


def _check_program(program: str, path: str, directory: Path) -> None:
    shown = repr(program[:200])
    if os.sep in program:
        if not (directory / program).is_file():
            raise JobFaultError(f"command not found: {shown}", 127)
        if not os.access(directory / program, os.X_OK):
            raise JobFaultError(f"{shown} is not executable; chmod +x it, or name its interpreter", 126)
    elif not shutil.which(
        program, path=os.pathsep.join(str(directory / part) for part in path.split(os.pathsep))
    ):
        hint = " (in a list, each argument is an item of its own)" if " " in program else ""
        raise JobFaultError(f"command not found: {shown}{hint}", 127)
