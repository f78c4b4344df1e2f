"""A job's uploaded code on this host. What the job changes or adds there is kept; the rest is only a copy."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from muster import archive
from muster.agent.accounts import Account, acting_as, hand_over
from muster.agent.drivers.process.program import JobFaultError
from muster.errors import MusterError
from muster.files import write_atomically

Download = Callable[[str, Path], None]
# For each unpacked path, what its status was. A write or a replacement changes that.
Manifest = Mapping[str, list[int]]
SUFFIX = ".unpacked"


def is_unpacked(directory: Path) -> bool:
    return _manifest_path(directory).exists()


def unpack(digest: str, directory: Path, download: Download, account: Account | None) -> None:
    """What an earlier attempt wrote there wins over the upload."""
    with tempfile.TemporaryDirectory(dir=directory.parent, prefix=".unpacking-") as scratch:
        packed, fresh = Path(scratch, "code.tar.gz"), Path(scratch, "code")
        download(digest, packed)
        with packed.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                raise MusterError("its code was damaged on the way")
        hand_over(packed, account)
        hand_over(Path(scratch), account)
        with acting_as(account):
            try:
                archive.unpack(packed, fresh)
            except archive.BadArchiveError as error:
                raise JobFaultError(str(error).rstrip(".")) from None
            manifest = {name: _stamp(directory / name) for name in _move_in(fresh, directory)}
    write_atomically(_manifest_path(directory), json.dumps(manifest))


def read_manifest(directory: Path) -> Manifest:
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(_manifest_path(directory).read_bytes()))
    return {}


def is_copy(directory: Path, name: str, manifest: Manifest) -> bool:
    with suppress(OSError):
        return name in manifest and manifest[name] == _stamp(directory / name)
    return False


def tidy(directory: Path, account: Account | None) -> None:
    """Deletes the files that are still as they were unpacked. The next attempt here unpacks them again."""
    manifest = read_manifest(directory)
    _manifest_path(directory).unlink(missing_ok=True)
    with acting_as(account):
        for name in manifest:
            if is_copy(directory, name, manifest):
                with suppress(OSError):
                    (directory / name).unlink()
        for folder, _, _ in os.walk(directory, topdown=False):
            with suppress(OSError):  # it is not empty
                Path(folder).rmdir()
    with suppress(OSError):
        directory.rmdir()


def _move_in(fresh: Path, directory: Path) -> Iterator[str]:
    for folder, folders, files in os.walk(fresh):
        links = [name for name in folders if Path(folder, name).is_symlink()]
        within = Path(folder).relative_to(fresh)
        with suppress(FileExistsError, NotADirectoryError):
            (directory / within).mkdir(exist_ok=True)
            for name in (*files, *links):
                if not os.path.lexists(directory / within / name):
                    Path(folder, name).rename(directory / within / name)
                    yield str(within / name)


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_ino, status.st_size, status.st_ctime_ns]


def _manifest_path(directory: Path) -> Path:
    return directory.with_name(directory.name + SUFFIX)
