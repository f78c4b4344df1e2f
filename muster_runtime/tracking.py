"""Carries an id that a service chooses, such as MLflow's run id, from one attempt to the next."""

from __future__ import annotations

import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Callable
from urllib.parse import quote


def remember(name: str, create: Callable[[], str]) -> str:
    """What `create` returned when this job first asked for `name`. Outside Muster, it is always called."""
    root = os.environ.get("MUSTER_CHECKPOINT_DIR")
    if not root:
        return create()
    # Another job may start from these checkpoints, and is another run.
    path = Path(root, quote(f".job-{os.environ.get('MUSTER_JOB', '')}-{name}", safe=""))
    with suppress(FileNotFoundError):
        return path.read_text(encoding="utf-8")
    value = create()
    if not isinstance(value, str):
        raise TypeError(f"create must return a string, not {value!r}")
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
    with draft.open("w", encoding="utf-8") as file:
        file.write(value)
        file.flush()
        os.fsync(file.fileno())
    # Unlike a rename, a link cannot replace what another rank has stored meanwhile.
    with suppress(FileExistsError):
        os.link(draft, path)
    draft.unlink()
    return path.read_text(encoding="utf-8")
