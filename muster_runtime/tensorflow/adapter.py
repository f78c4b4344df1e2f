"""Lets the handler take TensorFlow's cluster resolver and checkpoint in place of its own arguments."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

from muster_runtime.environment import Place, split_address

PREFIX = "ckpt"


class CheckpointAdapter:
    """`save` and `restore` for a tf.train.Checkpoint, or for the one in a CheckpointManager."""

    def __init__(self, checkpoint: Any, *, chief: bool) -> None:
        managed = hasattr(checkpoint, "restore_or_initialize")
        self.directory: str | None = checkpoint.directory if managed else None
        self._checkpoint = checkpoint.checkpoint if managed else checkpoint
        self._chief = chief
        if not all(hasattr(self._checkpoint, method) for method in ("read", "write")):
            raise TypeError(
                f"checkpoint must be a tf.train.Checkpoint or CheckpointManager, not {checkpoint!r}"
            )

    def save(self, directory: Path) -> None:
        if self._chief:
            self._write(directory)
        else:
            # Reading a variable can be a collective, so every worker writes, though one copy is enough.
            with tempfile.TemporaryDirectory(prefix="spare-", dir=directory) as spare:
                self._write(Path(spare))

    def restore(self, directory: Path) -> None:
        self._checkpoint.read(str(directory / PREFIX))

    def _write(self, directory: Path) -> None:
        self._checkpoint.write(str(directory / PREFIX))


def place_in_cluster(resolver: Any) -> Place | None:
    """The chief and the workers train in step. With parameter servers, only the first of them does."""
    if resolver is None:
        return None
    if not hasattr(resolver, "cluster_spec"):
        raise TypeError(f"{resolver!r} is not a cluster resolver; pass save= and restore= by name")
    cluster = resolver.cluster_spec()
    roles = [role for role in ("chief", "master", "worker") if role in cluster.jobs]
    trainers = [(role, index) for role in roles for index in cluster.task_indices(role)]
    if not trainers:
        return None
    if "ps" in cluster.jobs:
        trainers = trainers[:1]
    task = (resolver.task_type, resolver.task_id)
    rank = trainers.index(task) if task in trainers else len(trainers)
    return Place(rank, len(trainers), split_address(cluster.task_address(*trainers[0]))[0])


def is_end_of_data(error: Exception) -> bool:
    """Whether `error` is how an iterator, Python's or TensorFlow's, says that it has no more."""
    errors = getattr(sys.modules.get("tensorflow"), "errors", None)
    return isinstance(error, (StopIteration, getattr(errors, "OutOfRangeError", StopIteration)))
