"""Finding checkpoints, and telling whether one is whole."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterable

from muster_runtime.checkpoints.checksums import Piece, by_file, pieces
from muster_runtime.errors import CheckpointError

FOLDER_NAME = re.compile(r"step-\d{9,}-[0-9a-f]{8}")


@dataclass(frozen=True)
class Checkpoint:
    directory: Path
    step: int
    world_size: int


@dataclass(frozen=True)
class Marker:
    """Release 0.1 wrote only the checkpoint's step, world size and files' sizes."""

    checkpoint: Checkpoint
    sizes: dict[str, int]
    checksums: dict[str, list[int]] = field(default_factory=dict)
    job: str = ""
    save_seconds: float | None = None
    # What the next attempt must know of the run: see `Gang.facts`.
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def pieces(self) -> list[Piece]:
        return pieces({name: self.sizes[name] for name in self.checksums})

    def check_sums(self, sums: Iterable[int]) -> None:
        for name, found in by_file(self.pieces, sums).items():
            if found != self.checksums[name]:
                raise CheckpointError(f"{self.checkpoint.directory / name} has changed since it was saved")


def marker_paths(root: Path) -> list[Path]:
    """Newest first, without those that have been passed over."""
    names: set[str] = set()
    with suppress(FileNotFoundError):
        names = {path.name for path in root.iterdir()}
    paths = [root / name for name in names if name.endswith(".json") and FOLDER_NAME.fullmatch(name[:-5])]
    usable = [path for path in paths if passed_over_note(path).name not in names]
    return sorted(usable, key=lambda path: (step_of(path), path), reverse=True)


def step_of(folder_or_marker: Path) -> int:
    return int(folder_or_marker.name.split("-")[1])


def passed_over_note(marker: Path) -> Path:
    return marker.with_name(f".passed-over-{marker.stem}")


def read_marker(path: Path) -> Marker:
    """Raises CheckpointError if a file is missing or has another size.

    Other I/O errors pass through: storage that is merely unwell must not roll training back.
    """
    directory = path.with_suffix("")
    try:
        record = json.loads(path.read_bytes())
        checkpoint = Checkpoint(directory, int(record["step"]), int(record["world_size"]))
        directory.stat()
        for name, size in record["files"].items():
            if (found := (directory / name).lstat().st_size) != size:
                raise CheckpointError(f"{directory / name} has {found} bytes, but {size} were saved")
        later = {
            name: record[name] for name in ("checksums", "job", "save_seconds", "facts") if name in record
        }
        marker = Marker(checkpoint, record["files"], **later)
        marker.pieces  # noqa: B018 (raises if the checksums name other files)
    except FileNotFoundError as error:
        raise CheckpointError(f"{error.filename} is missing") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise CheckpointError(f"{path} is not a checkpoint marker") from None
    return marker


def all_damaged(root: Path, faults: Iterable[str]) -> CheckpointError:
    return CheckpointError(
        f"every checkpoint in {root} is damaged ({'; '.join(faults)}). "
        "Repair one, or delete them to train from the start"
    )
