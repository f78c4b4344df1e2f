"""The hosting rank's side of the agreement. Everything here runs on the hub's thread."""

from __future__ import annotations

import hmac
import time
from dataclasses import dataclass
from typing import Callable

from muster_runtime.agreement.messages import PROTOCOL_VERSION, VANISHED, Message, decode, encode
from muster_runtime.checkpoints import CheckpointWriter
from muster_runtime.errors import AgreementError, CheckpointError, MusterError, PeerError, describe
from muster_runtime.hub import Peer

NEVER = float("inf")


@dataclass
class Countdown:
    """The time that a notice leaves, and how much of it the last save needs."""

    deadline: float = NEVER
    window_seconds: float = 0.0
    save_seconds: float = 0.0
    step_seconds: float = 0.0

    @property
    def last_call(self) -> float:
        """When to choose the final step: early enough for a slow save, and for the process to exit."""
        exit_seconds = 1 + min(self.window_seconds / 20, 30)
        return self.deadline - exit_seconds - 2 * self.save_seconds - 3 * self.step_seconds

    def worth_training_on(self, now: float) -> bool:
        return now + self.step_seconds < self.last_call


class Coordinator:
    def __init__(
        self,
        writer: CheckpointWriter,
        *,
        rank: int,
        world_size: int,
        token: str,
        startup_seconds: float,
        period_seconds: float | None,
    ) -> None:
        self._writer = writer
        self._rank = rank
        self._world_size = world_size
        self._token = token
        self._period_seconds = period_seconds or NEVER
        self._join_deadline = time.monotonic() + startup_seconds
        self._ranks: dict[Peer, int] = {}
        self._observers: set[Peer] = set()
        self._stage = "joining"  # then "restoring" and "training"
        self._verdict: bytes | None = None  # the message that ended the agreement
        self._arrivals: dict[int, Message] = {}
        self._notice: str | None = None
        self._countdown = Countdown()
        self._save_due = NEVER
        self._save_started_at = 0.0
        # A round chooses one target. It lasts until the next commit, which makes late answers stale.
        self._round = 0
        self._offers: dict[int, list[int]] | None = None

    def received(self, peer: Peer, payload: bytes) -> None:
        message = decode(payload)
        if peer not in self._ranks:
            self._admit(peer, message)
        elif self._verdict is None:
            handlers: dict[str, Callable[[int, Message], None]] = {
                "meet": self._on_meet,
                "notice": self._on_notice,
                "offer": self._on_offer,
                "error": self._on_error,
                "leave": self._on_leave,
            }
            handlers[message["type"]](self._ranks[peer], message)

    def disconnected(self, peer: Peer) -> None:
        self._observers.discard(peer)
        rank = self._ranks.pop(peer, None)
        if rank is not None:
            self._fail(PeerError(rank, VANISHED))

    def tick(self, now: float) -> float:
        if self._verdict is not None:
            return NEVER
        if self._stage == "joining":
            if now < self._join_deadline:
                return self._join_deadline
            if missing := sorted(set(range(self._world_size)) - {self._rank, *self._ranks.values()}):
                names = ", ".join(map(str, missing[:50]))
                self._fail(AgreementError(f"{len(missing)} of {self._world_size} ranks never came: {names}"))
        if now >= self._save_due:
            self._freeze()
        return self._save_due

    def _admit(self, peer: Peer, hello: Message) -> None:
        rank = hello.get("rank")
        if not hmac.compare_digest(ascii(hello.get("token")), ascii(self._token)):
            peer.send(encode("refused", reason="the token is not this attempt's"))
        elif hello.get("version") != PROTOCOL_VERSION:
            peer.send(encode("refused", reason="the ranks run different versions of muster_runtime"))
        elif hello["type"] == "observe":
            self._observers.add(peer)
            if self._notice:
                peer.send(encode("notice", source=self._notice))
        elif hello["world_size"] != self._world_size or rank not in range(self._world_size):
            peer.send(encode("refused", reason=f"the host's world size is {self._world_size}"))
        elif rank in self._ranks.values() or self._stage != "joining":
            peer.send(encode("refused", reason=f"rank {rank} has joined already"))
        else:
            self._ranks[peer] = hello["rank"]
            peer.send(encode("welcome", host_rank=self._rank))
            if self._notice:
                peer.send(encode("notice", source=self._notice))
            if self._verdict:
                peer.send(self._verdict)

    def _on_notice(self, rank: int, message: Message) -> None:
        first = self._notice is None
        if first:
            self._notice = message["source"] + (f" on rank {rank}" if self._world_size > 1 else "")
            for peer in (*self._ranks, *self._observers):
                peer.send(encode("notice", source=self._notice))
        now = time.monotonic()
        if now + message["seconds"] < self._countdown.deadline:
            self._countdown.deadline = now + message["seconds"]
            self._countdown.window_seconds = message["seconds"]
        if self._stage == "joining":
            self._conclude(encode("dismissed"))
        elif self._stage == "training":
            self._save_due = min(self._save_due, self._countdown.last_call)
            if first or now >= self._save_due:
                self._freeze()
        # Sent after the freeze, so that the sender stays where it is until it has been frozen.
        next(peer for peer in self._ranks if self._ranks[peer] == rank).send(encode("heard"))

    def _freeze(self) -> None:
        self._save_due = NEVER
        if self._offers is None:
            self._round += 1
            self._offers = {}
            self._broadcast(encode("freeze", round=self._round))

    def _on_offer(self, rank: int, message: Message) -> None:
        if self._offers is not None and message["round"] == self._round:
            self._offers[rank] = message["passed"]
            if len(self._offers) == self._world_size:
                urgent = not self._countdown.worth_training_on(time.monotonic())
                self._broadcast(encode("target", passed=max(self._offers.values()), urgent=urgent))

    def _on_meet(self, rank: int, arrival: Message) -> None:
        other_rank, other = next(iter(self._arrivals.items()), (rank, arrival))
        if arrival["where"] != other["where"]:
            if arrival.get("last") or other.get("last"):
                self._conclude(encode("ended", reason="the ranks finished at different steps"))
            else:
                places = f"rank {rank} is at {arrival['where']} and rank {other_rank} at {other['where']}"
                self._fail(AgreementError(f"the ranks are not running the same loop: {places}"))
            return
        self._arrivals[rank] = arrival
        if len(self._arrivals) == self._world_size:
            arrivals, self._arrivals = list(self._arrivals.values()), {}
            try:
                self._broadcast(encode("released", **self._all_arrived(arrival["where"], arrivals)))
            except CheckpointError as error:
                self._fail(error)
            except Exception as error:
                self._fail(CheckpointError(f"cannot use the checkpoint directory: {describe(error)}"))

    def _all_arrived(self, where: Message, arrivals: list[Message]) -> Message:
        """Does the host's share of the work at a meeting point, and returns what the ranks need next."""
        point = where["point"]
        if point == "joined":
            self._stage = "restoring"
            checkpoint = self._writer.take_over()
            return {"folder": checkpoint.directory.name, "step": checkpoint.step} if checkpoint else {}
        if point == "restored":
            self._stage = "training"
            self._save_due = time.monotonic() + self._period_seconds
            return {"exit": self._notice is not None}
        if point == "begin":
            self._save_started_at = time.monotonic()
            self._countdown.step_seconds = max(arrival["step_seconds"] for arrival in arrivals)
            return {"folder": self._writer.begin(where["step"]).name}
        if point == "synced":
            return self._commit(where["step"])
        return {}

    def _commit(self, step: int) -> Message:
        self._writer.commit(step, self._world_size)
        now = time.monotonic()
        self._countdown.save_seconds = max(self._countdown.save_seconds, now - self._save_started_at)
        # Any commit serves a notice that came before it, even one that was begun for another reason.
        self._offers = None
        self._save_due = min(now + self._period_seconds, self._countdown.last_call)
        return {"committed": True, "exit": not self._countdown.worth_training_on(now)}

    def _on_error(self, rank: int, message: Message) -> None:
        self._fail(PeerError(rank, message["message"]))

    def _on_leave(self, rank: int, _: Message) -> None:
        self._conclude(encode("ended", reason=f"rank {rank} has finished"))

    def _fail(self, error: MusterError) -> None:
        rank, text = (error.rank, error.message) if isinstance(error, PeerError) else (self._rank, str(error))
        self._conclude(encode("failed", error=type(error).__name__, rank=rank, message=text[:4000]))

    def _conclude(self, verdict: bytes) -> None:
        if self._verdict is None:
            self._verdict = verdict
            self._broadcast(verdict)

    def _broadcast(self, data: bytes) -> None:
        for peer in self._ranks:
            peer.send(data)
