"""Finds out whether a checkpoint that would not restore is at fault, or the host, the store or the script.

It is at fault only if it fails, an older one then restores, and it fails again. Each try is in fresh
processes, since a failed restore may have left anything behind. This file carries the trial between them.
"""

from __future__ import annotations

import errno
import json
import re
from contextlib import suppress
from pathlib import Path

from muster_runtime.checkpoints.files import write_json
from muster_runtime.errors import MusterError, causes

_MACHINE_FAULT = re.compile(
    r"out of memory|CUDA error|NCCL|gloo|Connection (reset|closed)|timed out", re.IGNORECASE
)
_FILE_FAULTS = (None, errno.ENOENT, errno.EINVAL, errno.EISDIR, errno.ENOTDIR)


def may_be_the_checkpoints_fault(error: BaseException) -> bool:
    return not any(
        isinstance(cause, (MemoryError, ConnectionError, TimeoutError))
        or (isinstance(cause, OSError) and cause.errno not in _FILE_FAULTS)
        or (not isinstance(cause, (OSError, MusterError)) and _MACHINE_FAULT.search(str(cause)))
        for cause in causes(error)
    )


class Trial:
    """`failed` names the checkpoints that would not restore, and `witness` an older one that did."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / ".trial.json"
        self.failed: list[str] = []
        self.witness: str | None = None
        with suppress(FileNotFoundError, ValueError):
            self.failed, self.witness = json.loads(self._path.read_bytes())

    @property
    def seeks_witness(self) -> bool:
        return bool(self.failed) and self.witness is None

    def record(self, failed: list[str], witness: str | None) -> None:
        self.failed, self.witness = failed, witness
        if failed:
            write_json(self._path, [failed, witness])
        else:
            self._path.unlink(missing_ok=True)
