"""Release 0.1 kept every working folder on its host. This takes those of unfinished jobs to the store."""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

from muster.agent.accounts import Account, acting_as
from muster.agent.drivers.process.inheritance import copy_newer, written_in
from muster.agent.drivers.process.workfolders import SHARED_MODE, LocalFolder, SharedFolder
from muster.errors import MusterError, UnreachableError

# When its folder was last copied.
COPIED = ".copied"
logger = logging.getLogger(__name__)


class Upgrade:
    """`resumable` asks the server for the folders of this host's unfinished jobs that have `checkpoints`."""

    def __init__(self, work: Path, store: Path, resumable: Callable[[], Collection[str]]) -> None:
        self._work, self._jobs, self._resumable = work, store / "jobs", resumable
        self._copying = threading.Lock()

    def copy_all(self, wanted: Callable[[str], bool] = lambda _: True) -> None:
        """A job that waits may next start on any host, so its files cannot wait for it here."""
        for name in filter(wanted, self._ask()):
            try:
                self.copy(name)
            except OSError as error:
                logger.warning("Could not copy %s to the store: %s", self._work / name, error)

    def copy(self, name: str) -> None:
        """Copies what has changed since the last time. The originals stay: a checkpoint may name them."""
        local, job_folder, note = self._work / name, self._jobs / name, self._work / (name + COPIED)
        if not local.is_dir():
            return
        with self._copying:
            account = Account.owning(local)
            since = note.stat().st_mtime_ns if note.exists() else 0
            (draft := note.with_suffix(".copying")).touch()
            written = written_in(LocalFolder(local, account))
            with acting_as(account):
                if not job_folder.is_dir():  # it ran here with another store
                    return
                (shared := SharedFolder(job_folder, account).directory).mkdir(SHARED_MODE, exist_ok=True)
                if shared.is_symlink():  # a container could lead the agent anywhere
                    return
                changed = (each for each in written if os.lstat(local / each).st_ctime_ns >= since)
                copy_newer(local, changed, shared)
            draft.replace(note)

    def _ask(self) -> Collection[str]:
        while True:
            try:
                return self._resumable()
            except UnreachableError:
                time.sleep(1)
            except MusterError as error:
                logger.warning("Could not ask which working folders belong on the store: %s", error)
                return ()
