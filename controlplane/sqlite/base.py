"""Django's SQLite backend, kept off network mounts, and made fit for many threads."""

import sqlite3
import threading
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from django.db.backends.sqlite3 import base

from muster.errors import RefusedError

# WAL needs shared memory and sound locks, which none of these gives.
NETWORK_FILE_SYSTEMS = (
    *("nfs", "cifs", "smb", "afs", "ceph", "glusterfs", "lustre", "gpfs", "beegfs", "wekafs", "panfs", "9p"),
    *(
        "fuse.sshfs",
        "fuse.glusterfs",
        "fuse.ceph",
        "fuse.juicefs",
        "fuse.s3fs",
        "fuse.gcsfuse",
        "fuse.rclone",
    ),
)
# The first with RETURNING.
OLDEST_VERSION = (3, 35)
_turn = threading.Lock()


class DatabaseWrapper(base.DatabaseWrapper):
    _has_turn = False

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        refuse_old_library()
        refuse_network_mount(Path(conn_params["database"]))
        return super().get_new_connection(conn_params)

    def _close(self) -> None:
        try:
            super()._close()  # type: ignore[misc]
        finally:
            self._end_turn()

    def _start_transaction_under_autocommit(self) -> None:
        """SQLite has a waiting writer sleep and try again, for longer each time. A lock wakes it at once."""
        self._has_turn = _turn.acquire(timeout=self.settings_dict["OPTIONS"]["timeout"])
        try:
            super()._start_transaction_under_autocommit()  # type: ignore[misc]
        except BaseException:
            self._end_turn()
            raise

    def _commit(self) -> None:
        super()._commit()  # type: ignore[misc]
        self._end_turn()

    def _rollback(self) -> None:
        try:
            super()._rollback()  # type: ignore[misc]
        finally:
            self._end_turn()

    def _end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            _turn.release()


def refuse_old_library() -> None:
    if sqlite3.sqlite_version_info < OLDEST_VERSION:
        raise RefusedError(
            f"This Python has SQLite {sqlite3.sqlite_version}, and Muster needs 3.35 or later. "
            "Use a Python that brings its own, such as conda's or uv's, or set DATABASE_URL to PostgreSQL."
        )


@cache
def refuse_network_mount(path: Path) -> None:
    real = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    # Of two on one folder, as under autofs, the later hides the earlier.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if mount and mount.fstype.startswith(NETWORK_FILE_SYSTEMS):
        raise RefusedError(
            f"{path.parent} is on a network mount ({mount.fstype}), where SQLite can be corrupted. "
            "Set MUSTER_HOME to a folder on a local disk, or DATABASE_URL to PostgreSQL."
        )
