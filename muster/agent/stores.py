"""Finding this host's store, and noticing when it stops answering."""

import logging
import os
import secrets
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from muster.agent.connection import Connection
from muster.errors import RefusedError, UnreachableError
from muster.files import read_or_create, write_atomically
from muster.protocol import Store
from muster.units import about_duration

MARKER = ".muster-store"
LOOK_SECONDS = 5.0
HUNG_SECONDS = 15.0
_REPLACED = "another store is there"
logger = logging.getLogger(__name__)


def find_store(connection: Connection, pool: str, shared: Path | None, state: Path) -> Store:
    """A store on a mount is remembered. If the mount is missing, a new one must not be made beneath it."""
    memo = state / "store.json"
    with suppress(FileNotFoundError, ValueError):
        known = Store.model_validate_json(memo.read_bytes())
        if shared in (None, Path(known.path)) and not _is_replaced(known):
            return known
    store = _choose_store(connection, pool, shared, state)
    memo.unlink(missing_ok=True)
    if Path(store.path).stat().st_dev != state.stat().st_dev:
        write_atomically(memo, store.model_dump_json())
    return store


def _is_replaced(store: Store) -> bool:
    answers: list[str] = []
    look = threading.Thread(target=lambda: answers.append(why_unusable(store)), daemon=True)
    look.start()
    look.join(LOOK_SECONDS)
    return answers == [_REPLACED]


def _choose_store(connection: Connection, pool: str, shared: Path | None, state: Path) -> Store:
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
    elif not os.access(shared / MARKER, os.F_OK):
        _warn_of_a_second_store(connection, pool, shared)
    folder = shared or state / "shared"
    try:
        return Store(id=read_or_create(folder / MARKER, secrets.token_hex(16), mode=0o644), path=str(folder))
    except OSError as error:
        raise RefusedError(f"Cannot keep checkpoints in {folder}: {error.strerror}.") from None


def _warn_of_a_second_store(connection: Connection, pool: str, shared: Path) -> None:
    with suppress(UnreachableError):
        known = connection.stores(pool)
        if known.stores and known.has_nodes:
            logger.warning(
                "%s is not the pool's store %s, so jobs that checkpoint cannot span this host and the "
                "others. If it should be, mount it and start the agent again.",
                shared,
                known.stores[0].path,
            )


def _open_to_every_account(store: Store) -> None:
    """Each job's folder is made by its owner. As in /tmp, nobody can remove another's."""
    try:
        (jobs := Path(store.path, "jobs")).mkdir(exist_ok=True)
        if not jobs.stat().st_mode & stat.S_IWOTH:
            jobs.chmod(0o1777)
    except OSError as error:
        logger.warning(
            "Jobs need %s/jobs with mode 1777, and it cannot be made so: %s.", store.path, error.strerror
        )


def why_unusable(store: Store) -> str:
    """Empty if it is usable. On a hung mount this never returns."""
    try:
        return "" if Path(store.path, MARKER).read_text().strip() == store.id else _REPLACED
    except FileNotFoundError:
        return "it is not mounted"
    except OSError as error:
        return error.strerror or str(error)


def watch_store(store: Store, note: Callable[[str], None], *, open_to_all: bool) -> None:
    """Keeps noting why the store is of no use, or nothing once it is. Returns after the first note."""
    noted = threading.Event()

    def complain(why: str) -> None:
        note(why and f"Its store {store.path[:150]} is unusable: {why[:70]}.")
        noted.set()

    def watch(to_open: bool) -> None:
        while True:
            alarm = threading.Timer(HUNG_SECONDS, complain, [f"no answer for {about_duration(HUNG_SECONDS)}"])
            alarm.daemon = True
            alarm.start()
            if not (why := why_unusable(store)) and to_open:
                _open_to_every_account(store)
                to_open = False
            alarm.cancel()
            complain(why)
            time.sleep(LOOK_SECONDS)

    threading.Thread(target=watch, args=(open_to_all,), name="store", daemon=True).start()
    noted.wait()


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
