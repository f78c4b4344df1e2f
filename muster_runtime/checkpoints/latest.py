"""The newest checkpoint, for a reader that does not train, such as an evaluator or an export."""

from __future__ import annotations

import logging
import os
from functools import lru_cache
from pathlib import Path

from muster_runtime.checkpoints.checksums import Piece, checksum
from muster_runtime.checkpoints.markers import Checkpoint, all_damaged, marker_paths, read_marker
from muster_runtime.errors import CheckpointError
from muster_runtime.runs.records import latest_folder

logger = logging.getLogger(__name__)


def latest_checkpoint(root: str | os.PathLike[str]) -> Checkpoint | None:
    """The newest whole checkpoint of the latest run under `root`. Raises if it has some and none is whole."""
    folder, faults = latest_folder(Path(root)), []
    for path in marker_paths(folder):
        try:
            marker = read_marker(path)
            directory = marker.checkpoint.directory
            marker.check_sums(
                _checksum(directory, piece, (directory / piece[0]).stat().st_ctime_ns)
                for piece in marker.pieces
            )
            return marker.checkpoint
        except (CheckpointError, FileNotFoundError) as fault:  # the run may have pruned it meanwhile
            logger.warning("Passing over a damaged checkpoint: %s", fault)
            faults.append(str(fault))
    if faults:
        raise all_damaged(folder, faults)
    return None


@lru_cache(maxsize=1 << 16)
def _checksum(directory: Path, piece: Piece, _changed_at: int) -> int:
    """An evaluator asks every few seconds, and must not read it all each time."""
    return checksum(directory, piece)
