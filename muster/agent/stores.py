"""Finding this host's store, and noticing when it stops answering."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from muster.agent.connection import Connection
from muster.errors import RefusedError, UnreachableError
from muster.files import read_or_create
from muster.protocol import Store
from muster.units import about_duration

MARKER = ".muster-store"
LOOK_SECONDS = 5.0
HUNG_SECONDS = 15.0
logger = logging.getLogger(__name__)


def find_store(connection: Connection, pool: str, shared: Path | None, state: Path) -> Store:
    """The folder that was named, else one that the pool has and this host sees, else one of its own."""
    if shared is None:
        stores = _pools_stores(connection, pool, has_joined=(state / "replicas").exists())
        if seen := next((store for store in stores if not why_unusable(store)), None):
            return seen
        if stores:
            logger.warning(
                "This host does not see the pool's store %s, so jobs that checkpoint cannot span it and "
                "the others. Start every agent with --shared DIR on a common file system.",
                stores[0].path,
            )
    folder = shared or state / "shared"
    try:
        return Store(id=read_or_create(folder / MARKER, secrets.token_hex(16), mode=0o644), path=str(folder))
    except OSError as error:
        raise RefusedError(f"Cannot keep checkpoints in {folder}: {error.strerror}.") from None


def open_to_every_account(store: Store) -> None:
    """Each job's folder is made by its owner. As in /tmp, nobody can remove another's."""
    with suppress(OSError):  # it is there already; or else a job's start says what is wrong
        (jobs := Path(store.path, "jobs")).mkdir()
        jobs.chmod(0o1777)


def why_unusable(store: Store) -> str:
    """Empty if it is usable. On a hung mount this never returns."""
    try:
        return "" if Path(store.path, MARKER).read_text().strip() == store.id else "another store is there"
    except FileNotFoundError:
        return "it is not mounted"
    except OSError as error:
        return error.strerror or str(error)


def watch_store(store: Store, note: Callable[[str], None]) -> None:
    """For a thread of its own. Notes why the store is of no use, or nothing once it is again."""

    def complain(why: str) -> None:
        note(why and f"Its store {store.path[:150]} is unusable: {why[:70]}.")

    while True:
        alarm = threading.Timer(HUNG_SECONDS, complain, [f"no answer for {about_duration(HUNG_SECONDS)}"])
        alarm.daemon = True
        alarm.start()
        why = why_unusable(store)
        alarm.cancel()
        complain(why)
        time.sleep(LOOK_SECONDS)


def _pools_stores(connection: Connection, pool: str, *, has_joined: bool) -> list[Store]:
    """A host that has joined before waits for the server, since it may only have booted first."""
    warned = False
    while True:
        try:
            return connection.stores(pool).stores
        except UnreachableError as error:
            if not has_joined:
                raise
            if not warned:
                logger.warning("%s Trying again.", error)
            warned = True
            time.sleep(1)
