"""What the ranks of a job do together: start, save, and part."""

from __future__ import annotations

import logging
import os
import threading
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Callable

from muster_runtime.agreement.coordinator import Coordinator
from muster_runtime.agreement.member import Member
from muster_runtime.agreement.messages import MAX_MESSAGE_BYTES, Message
from muster_runtime.agreement.venue import Venue
from muster_runtime.checkpoints import CheckpointWriter, sync_tree
from muster_runtime.environment import Place, first_in_replica, number_from_environment
from muster_runtime.errors import AgreementError, MusterError
from muster_runtime.hub import Hub
from muster_runtime.platforms import Notice
from muster_runtime.progress import Progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """What the script asked for."""

    save: Callable[[Path], object]
    restore: Callable[[Path], object]
    checkpoint_dir: Path
    checkpoint_every: int | timedelta | None
    total_steps: int | None
    keep: int
    startup_timeout: float


class Gang:
    """A trainer's part. `start` and `save` return whether the process should go on."""

    def __init__(self, plan: Plan, place: Place, progress: Progress) -> None:
        self._plan = plan
        self._place = place
        self._progress = progress
        self._venue = Venue(place, plan.checkpoint_dir)
        self._every_steps = plan.checkpoint_every if isinstance(plan.checkpoint_every, int) else None
        self._hub: Hub | None = None
        self._member: Member | None = None
        self._joining = threading.Lock()
        self._early_notice: Notice | None = None
        self._warned = False

    @property
    def failure(self) -> MusterError | None:
        return self._member.failure if self._member else None

    def start(self) -> bool:
        """Waits for every rank, and restores the checkpoint that the host chooses for all."""
        if not self._connect():
            return False
        assert self._member
        settings = {
            "total_steps": self._plan.total_steps,
            "checkpoint_every": str(self._plan.checkpoint_every),
        }
        chosen = self._meet_at_start({"point": "joined", **settings})
        self._venue.withdraw()
        if chosen is None:
            return False
        if "folder" in chosen:
            logger.info("Resuming from step %d", chosen["step"])
            self._plan.restore(self._plan.checkpoint_dir / chosen["folder"])
            self._progress.restored(chosen["step"])
            self._member.resume_from(chosen["step"])
        release = self._meet_at_start({"point": "restored"})
        return release is not None and not release["exit"]

    def _connect(self) -> bool:
        if self._place.hosts_agreement:
            self._hub = Hub(
                self._coordinator(), self._venue.open(), limit=MAX_MESSAGE_BYTES, name="muster-host"
            )
            sock = self._hub.connect_locally()
            self._hub.start()
            host_rank = self._venue.greet(sock, self._venue.token)
        elif connection := self._venue.dial(self._plan.startup_timeout, lambda: bool(self._early_notice)):
            sock, host_rank = connection
        else:
            return False
        with self._joining:
            self._member = Member(sock, host_rank, self._progress)
            if self._early_notice:
                self._member.give_notice(self._early_notice)
        return True

    def _coordinator(self) -> Coordinator:
        plan, period = self._plan, self._plan.checkpoint_every
        job, attempt = os.environ.get("MUSTER_JOB", ""), number_from_environment("MUSTER_ATTEMPT", int, 0)
        return Coordinator(
            CheckpointWriter(plan.checkpoint_dir, job=job, attempt=attempt, keep=plan.keep),
            rank=self._place.rank,
            world_size=self._place.world_size,
            token=self._venue.token,
            startup_seconds=plan.startup_timeout,
            period_seconds=period.total_seconds() if isinstance(period, timedelta) else None,
        )

    def _meet_at_start(self, where: Message) -> Message | None:
        assert self._member
        release = self._member.meet(where)
        if release is None and self._progress.notice is None:
            raise AgreementError(f"training cannot start: {self._member.ended_because}")
        return release

    def give_notice(self, notice: Notice) -> None:
        with self._joining:
            if self._member:
                self._member.give_notice(notice)
            else:
                self._early_notice = notice

    def must_save_after(self, step: int) -> bool:
        assert self._member
        agreed = self._member.must_save_after(step)
        return agreed or (self._every_steps is not None and step % self._every_steps == 0)

    def must_halt(self) -> bool:
        assert self._member
        return self._member.must_halt() and self._progress.is_saved

    def save(self, *, last: bool = False) -> bool:
        assert self._member
        progress, step = self._progress, self._progress.step
        if progress.is_saved:
            return True
        where = {"point": "begin", "step": step}
        begun = self._member.meet(where, last=last, step_seconds=progress.slowest_recent_step)
        outcome = self._write(self._plan.checkpoint_dir / begun["folder"], step) if begun else None
        if outcome is None and not self._warned:
            logger.warning("No checkpoint from step %d on: %s", step, self._member.ended_because)
            self._warned = True
        return not (outcome and outcome["exit"])

    def _write(self, directory: Path, step: int) -> Message | None:
        assert self._member
        with self._progress.saving():
            # A network file system may not show this machine the host's new folder yet.
            directory.mkdir(parents=True, exist_ok=True)
            self._plan.save(directory)
            if not self._member.meet({"point": "written", "step": step}):
                return None
            if first_in_replica():
                sync_tree(directory)
            outcome = self._member.meet({"point": "synced", "step": step})
            if outcome:
                self._progress.committed()
            return outcome

    def report_error(self, message: str) -> MusterError | None:
        """Tells the other ranks, and returns the failure that came first if it is not this one."""
        return self._member.report_error(message) if self._member else None

    def leave(self) -> None:
        if self._member:
            self._member.leave()
        if self._hub:
            self._venue.withdraw()
            self._hub.close()


class Bystander:
    """The part of a replica that does not train in step, such as an evaluator or an asynchronous worker.

    It never touches the checkpoints: restoring in a late worker would roll shared parameters back.
    """

    failure = None

    def __init__(self) -> None:
        self._noticed = False

    def start(self) -> bool:
        return True

    def give_notice(self, notice: Notice) -> None:
        self._noticed = True

    def must_save_after(self, step: int) -> bool:
        return self._noticed

    def must_halt(self) -> bool:
        return self._noticed

    def save(self, *, last: bool = False) -> bool:
        return not self._noticed

    def report_error(self, message: str) -> MusterError | None:
        return None

    def leave(self) -> None:
        pass
