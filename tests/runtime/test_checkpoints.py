"""A checkpoint is whole or absent, and only the newest attempt may add or remove one."""

import json
import os
import threading
from pathlib import Path

import pytest

from muster_runtime import CheckpointError, SupersededError, latest_checkpoint
from muster_runtime.checkpoints.checksums import by_file, checksum
from muster_runtime.checkpoints.files import sync_tree
from muster_runtime.checkpoints.writer import CheckpointWriter
from tests.runtime.harness import exit_codes, expected_weight
from tests.support.waiting import wait_until

EVERY_5 = {"handler": {"checkpoint_every": 5}}


def writer(root, attempt, *, job="7", keep=3):
    taken = CheckpointWriter(root, job=job, attempt=attempt, keep=keep)
    taken.take_over()
    return taken


def save(writer, step):
    directory = writer.begin(step)
    (directory / "nested").mkdir()
    (directory / "nested" / "weights").write_text(f"step {step}")
    sizes, pieces = writer.survey()
    sums = [checksum(directory, piece) for piece in pieces]
    writer.commit(step, world_size=1, files=sizes, checksums=by_file(pieces, sums))
    return directory


def test_routine_checkpoints_keep_the_last_few(job):
    assert exit_codes(job.start(2, steps=27, **EVERY_5)) == [0, 0]
    assert job.committed_steps() == [15, 20, 25]
    assert len(list(job.checkpoints.rglob("shard-0"))) == 3
    marker = json.loads(max(job.checkpoints.glob("step-*.json")).read_text())
    assert (marker["step"], marker["world_size"], marker["attempt"]) == (25, 2, 1)


def test_routine_checkpoints_can_go_by_the_clock(job):
    gang = job.start(3, period_seconds=0.05)
    steps = [[process.await_event("saved", count)["step"] for count in (1, 2, 3)] for process in gang]
    assert steps == [steps[0]] * 3
    assert steps[0] == sorted(set(steps[0]))


@pytest.mark.parametrize("victim", [0, 1])
def test_sigkill_during_a_save_restores_the_previous_checkpoint(job, victim):
    gang = job.start(2, ranks={victim: {"at": {"save 10": "die"}}}, **EVERY_5)
    assert (gang[victim].wait(), gang[1 - victim].wait()) == (-9, 1)
    assert len(list(job.checkpoints.glob("step-000000010-*"))) == 1

    gang = job.start(2, steps=12, **EVERY_5)
    assert exit_codes(gang) == [0, 0]
    assert gang[1].steps("ready") == [5]
    assert gang[1].await_event("done")["weight"] == expected_weight(12)
    assert len(list(job.checkpoints.rglob("shard-0"))) == 2, "the half-written folder is cleared away"


def test_nothing_counts_until_the_slowest_rank_has_saved(job):
    gang = job.start(2, coupled=False, steps=5, ranks={1: {"at": {"save 5": "wait"}}}, **EVERY_5)
    gang[0].await_event("saved")
    gang[1].await_event("waiting")
    assert latest_checkpoint(job.checkpoints) is None
    gang[1].proceed()
    assert exit_codes(gang) == [0, 0]
    assert latest_checkpoint(job.checkpoints).step == 5


DAMAGE = {
    "truncated file": lambda folder: (folder / "nested" / "weights").write_text("st"),
    "overwritten file": lambda folder: (folder / "nested" / "weights").write_text("step 3"),
    "missing file": lambda folder: (folder / "nested" / "weights").unlink(),
    "missing folder": lambda folder: folder.rename(folder.with_name("elsewhere")),
    "torn marker": lambda folder: folder.with_suffix(".json").write_text('{"step": 2, "wor'),
    "foreign marker": lambda folder: folder.with_suffix(".json").write_text("[]"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_torn_checkpoint_is_passed_over(tmp_path, damage):
    first = writer(tmp_path, 1)
    whole = save(first, 1)
    DAMAGE[damage](save(first, 2))
    assert latest_checkpoint(tmp_path).directory == whole


def test_a_torn_checkpoint_does_not_push_out_a_whole_one(tmp_path):
    first = writer(tmp_path, 1)
    save(first, 1)
    DAMAGE["truncated file"](save(first, 9))
    save(writer(tmp_path, 2, keep=1), 2)
    assert latest_checkpoint(tmp_path).step == 2


def test_a_job_does_not_silently_start_again_when_every_checkpoint_is_torn(job):
    assert exit_codes(job.start(2, steps=5, **EVERY_5)) == [0, 0]
    (shard,) = job.checkpoints.rglob("shard-1")
    shard.write_text("")
    gang = job.start(2, steps=5)
    assert exit_codes(gang) == [1, 1]
    assert all(f"{shard} has 0 bytes" in process.errors for process in gang)
    assert job.committed_steps() == [5]


def test_the_scripts_own_files_are_left_alone(tmp_path):
    own = [tmp_path / name for name in ("step-5", "best.pt", "step-000000001-notes.json")]
    for path in own:
        path.write_text("mine")
    for attempt in (1, 2):
        save(writer(tmp_path, attempt, keep=1), attempt)
    assert [path.read_text() for path in own] == ["mine"] * 3


def test_syncing_reaches_every_file_and_folder(tmp_path, monkeypatch):
    folder = save(writer(tmp_path, 1), 1)
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    sync_tree(folder)
    assert synced == {path.stat().st_ino for path in (folder, *folder.rglob("*"))}


class TestFencing:
    def test_a_cut_off_attempt_that_keeps_saving_cannot_touch_its_successor(self, job):
        eager = {"handler": {"checkpoint_every": 50, "keep": 1}}
        zombie = job.start(2, at={"save 100": "wait"}, **eager)
        for process in zombie:
            process.await_event("waiting")
        successor = job.start(2, steps=60, finish=True, **eager)
        assert exit_codes(successor) == [0, 0]
        assert successor[0].steps("ready") == [50]

        for process in zombie:
            process.proceed()
        assert exit_codes(zombie) == [1, 1]
        assert job.committed_steps() == [60]
        assert latest_checkpoint(job.checkpoints).step == 60

    def test_a_superseded_attempt_is_told_why_it_must_stop(self, job):
        zombie = job.start(2, ranks={0: {"at": {"step 3": "wait"}}}, **EVERY_5)
        zombie[0].await_event("waiting")
        assert exit_codes(job.start(1, steps=1)) == [0]
        zombie[0].proceed()
        assert exit_codes(zombie) == [1, 1]
        assert all("SupersededError" in process.errors for process in zombie)
        assert not list(job.checkpoints.glob("step-*"))

    def test_an_older_attempt_that_starts_late_is_refused(self, tmp_path):
        newer = writer(tmp_path, 3)
        with pytest.raises(SupersededError, match="attempt 2 has been superseded"):
            writer(tmp_path, 2)
        assert save(newer, 1) == latest_checkpoint(tmp_path).directory

    def test_another_job_may_continue_from_the_same_directory(self, tmp_path):
        save(writer(tmp_path, 5), 1)
        assert save(writer(tmp_path, 1, job="8"), 2) == latest_checkpoint(tmp_path).directory

    def test_a_takeover_at_the_last_moment_of_a_commit_still_stops_it(self, tmp_path, monkeypatch):
        old = writer(tmp_path, 1, keep=1)
        chosen = save(old, 1)
        rename = Path.rename

        def lose_the_race(path, target):
            if path.name == "marker.json":
                writer(tmp_path, 2)
            return rename(path, target)

        monkeypatch.setattr(Path, "rename", lose_the_race)
        with pytest.raises(SupersededError):
            save(old, 2)
        assert latest_checkpoint(tmp_path).directory == chosen

    def test_a_lease_that_was_looked_up_before_the_takeover_is_useless_too(self, tmp_path):
        marker = save(writer(tmp_path, 1), 1).with_suffix(".json")
        (lease,) = tmp_path.glob(".writer-*")
        (lease / "marker.json").write_text("{}")
        remembered = os.open(lease, os.O_RDONLY)  # as a rename in flight, or an NFS client, holds it
        writer(tmp_path, 2)
        with pytest.raises(FileNotFoundError):
            os.rename("marker.json", marker, src_dir_fd=remembered)
        with pytest.raises(FileNotFoundError):
            os.rename(marker, "trash", dst_dir_fd=remembered)
        os.close(remembered)

    @pytest.mark.parametrize("head_start", range(1, 11))
    def test_what_a_successor_chooses_outlives_a_predecessor_saving_flat_out(self, tmp_path, head_start):
        old, saved = writer(tmp_path, 1, keep=1), []

        def keep_saving():
            try:
                while len(saved) < 100_000:
                    saved.append(save(old, len(saved) + 1))
            except CheckpointError as error:
                saved.append(error)

        zombie = threading.Thread(target=keep_saving)
        zombie.start()
        wait_until(lambda: len(saved) >= head_start, "a few saves")
        writer(tmp_path, 2, keep=1)
        chosen = latest_checkpoint(tmp_path)
        zombie.join()
        assert isinstance(saved[-1], SupersededError)
        assert latest_checkpoint(tmp_path) == chosen
