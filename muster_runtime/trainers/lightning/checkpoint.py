"""The files of a checkpoint: Lightning's own, and for each rank what that leaves out."""

from __future__ import annotations

import math
import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from muster_runtime.trainers.lightning import metrics
from muster_runtime.trainers.lightning.package import is_sharded
from muster_runtime.trainers.lightning.packing import pack, unpack

LIGHTNINGS = "lightning.ckpt"


def write(trainer: Any, directory: Path, own: dict[str, Any]) -> None:
    """`save_checkpoint` ends with a barrier, which a rank that fails to write would miss."""
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    if is_sharded(trainer):
        trainer.strategy.save_checkpoint(checkpoint, directory / LIGHTNINGS)
    elif trainer.is_global_zero:
        with (directory / LIGHTNINGS).open("wb") as file:  # given a path, torch hides why a write failed
            torch.save(checkpoint, file)
    (directory / f"rank-{trainer.global_rank}.pt").write_bytes(pack(own))


def read_lightnings(directory: Path) -> dict[str, Any]:
    checkpoint: dict[str, Any] = torch.load(directory / LIGHTNINGS, map_location="cpu", weights_only=False)
    return checkpoint


def read_own(trainer: Any, directory: Path) -> dict[str, Any]:
    rank, size = trainer.global_rank, trainer.world_size
    if old := len(list(directory.glob("rank-*.pickle"))):
        return _from_release_0_1(directory / f"rank-{rank % old}.pickle")

    def read(rank: int) -> Any:
        return unpack((directory / f"rank-{rank}.pt").read_bytes(), trainer.strategy.root_device)

    ranks = len(list(directory.glob("rank-*.pt"))) or 1
    own: dict[str, Any] = read(rank % ranks)  # a rank that is new borrows from another
    if ranks != size:
        kept = ("metrics", "attributes")
        everyones = [{name: each[name] for name in kept} for each in map(read, range(ranks))]
        metrics.share_out(own["metrics"], [each["metrics"] for each in everyones], size)
        taken_over = [each["attributes"] for each in everyones[rank::size]]
        metrics.regroup_torchmetrics(trainer.lightning_module, own["attributes"], taken_over)
    return own


def recount_batches(trainer: Any, own: dict[str, Any]) -> None:
    """Where the batches are not kept, leaves the same share of the epoch behind, however it is now cut."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    in_epoch, in_step = trainer.num_training_batches, trainer.accumulate_grad_batches
    was_in_epoch, was_in_step = own["batches"]
    done = progress.current.completed
    if (in_epoch, in_step) == (was_in_epoch, was_in_step) or not done:
        return
    steps = math.ceil(done / was_in_step)
    if math.isfinite(in_epoch) and math.isfinite(was_in_epoch):
        steps = steps * math.ceil(in_epoch / in_step) // math.ceil(was_in_epoch / was_in_step)
    now_done = min(steps * in_step, in_epoch)
    for counts, count in (
        (progress.total, progress.total.completed * now_done // done),
        (progress.current, now_done),
    ):
        counts.ready = counts.started = counts.processed = counts.completed = count
    own["position"].update(read=None, prefetched=None)


class _OldNotes(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return SimpleNamespace if name == "_Notes" else super().find_class(module, name)


def _from_release_0_1(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        notes = _OldNotes(file).load()
    position = {}
    if notes.mid_fit:
        before, after = notes.epoch_random
        start: dict[str, Any] = {"with_loaders": None, "random": before, "attributes": None, "workers": []}
        position = {"start": start, "marks": [(0, after)], "read": None}
    return {
        "random": notes.random,
        "finished": not notes.mid_fit,
        "should_stop": notes.stopped_early,
        "batches": (notes.batches_in_epoch, notes.batches_in_step),
        "position": position,
        "metrics": {"latest": {"_callback_metrics": notes.metrics}, "logged": {}},
    }
