"""Walking, syncing and replacing files."""

from __future__ import annotations

import json
import os
import secrets
import stat
from pathlib import Path
from typing import Iterator


def contents(directory: Path) -> Iterator[Path]:
    """Unlike `rglob`, this does not pass over a folder that it cannot read."""
    for path in directory.iterdir():
        yield path
        if is_folder(path):
            yield from contents(path)


def is_folder(path: Path) -> bool:
    return stat.S_ISDIR(path.lstat().st_mode)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(directory: Path) -> None:
    """Puts what this machine has written under `directory` on disk."""
    for path in contents(directory):
        mode = path.lstat().st_mode
        if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
            sync(path)
    sync(directory)


def write_json(path: Path, value: object) -> None:
    """Replaces the file whole, or not at all."""
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
    try:
        draft.write_text(json.dumps(value, indent=1, sort_keys=True))
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
