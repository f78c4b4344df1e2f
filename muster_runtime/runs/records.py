"""What is kept about each run, in `.run.json` in its folder."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from muster_runtime.checkpoints.files import write_json
from muster_runtime.checkpoints.markers import marker_paths
from muster_runtime.errors import CheckpointError
from muster_runtime.runs.identity import Identity

RECORD = ".run.json"
_LATER_RUN = re.compile(r"run-([2-9]|[1-9]\d+)")


@dataclass
class Holder:
    """The process that last took the run up."""

    job: str
    attempt: int
    restarts: int  # how often torchrun had restarted its workers within the attempt
    pid: int

    @classmethod
    def this_process(cls) -> Holder:
        attempt, restarts = (
            os.environ.get(name) for name in ("MUSTER_ATTEMPT", "TORCHELASTIC_RESTART_COUNT")
        )
        return cls(os.environ.get("MUSTER_JOB", ""), int(attempt or 0), int(restarts or 0), os.getpid())

    def shares_attempt_with(self, other: Holder) -> bool:
        return (self.job, self.attempt, self.restarts) == (other.job, other.attempt, other.restarts)


@dataclass
class Run:
    folder: Path
    number: int
    # Release 0.1 kept no record, so its runs have neither of these.
    identity: Identity | None = None
    holder: Holder | None = None
    finished: bool = False
    whole_command: bool = False  # its process was all that its replica ran
    first_replicas: int = 0  # the job's size when it first trained
    # What the hooks seeded each process with, and whether later attempts are to use the same.
    seeds: dict[str, int] = field(default_factory=dict)
    repeats_seeds: bool = False

    @property
    def has_checkpoints(self) -> bool:
        return bool(marker_paths(self.folder))

    def write(self) -> None:
        record = {name: value for name, value in asdict(self).items() if name not in ("folder", "number")}
        write_json(self.folder / RECORD, record)


def folder_of(root: Path, number: int) -> Path:
    return root if number == 1 else root / f"run-{number}"


def read_runs(root: Path) -> list[Run]:
    """In the order in which they first began."""
    numbers = [1]
    with suppress(FileNotFoundError):
        numbers += sorted(
            int(name[1]) for path in root.iterdir() if (name := _LATER_RUN.fullmatch(path.name))
        )
    runs = (_read(folder_of(root, number), number) for number in numbers)
    return [run for run in runs if run.holder or run.has_checkpoints]


def latest_folder(root: Path) -> Path:
    """That of the last run which this attempt has come to, or else of the last that has saved."""
    me, runs = Holder.this_process(), read_runs(root)
    reached = [run for run in runs if run.holder and run.holder.shares_attempt_with(me)]
    return next((run.folder for run in reversed(reached or runs) if run.has_checkpoints), root)


def _read(folder: Path, number: int) -> Run:
    try:
        record = json.loads((folder / RECORD).read_bytes())
        parts = {"identity": Identity(*record["identity"]), "holder": Holder(**record["holder"])}
        return Run(folder, number, **{**record, **parts})
    except (FileNotFoundError, NotADirectoryError):
        return Run(folder, number)
    except (ValueError, LookupError, TypeError):
        raise CheckpointError(
            f"{folder / RECORD} is damaged. Delete it to give its run to the next"
        ) from None
