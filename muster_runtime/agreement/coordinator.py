"""The hosting rank's side of the agreement. Everything here runs on the hub's thread."""

from __future__ import annotations

import hashlib
import hmac
import time
from contextlib import contextmanager, suppress
from typing import Callable, Iterator

from muster_runtime.agreement.messages import (
    MAX_MESSAGE_BYTES,
    PROTOCOL_VERSION,
    VANISHED,
    Message,
    decode,
    encode,
)
from muster_runtime.agreement.opening import Claim, Opening, Restart
from muster_runtime.agreement.saves import Saves
from muster_runtime.agreement.timing import NEVER, Countdown, Every, retry_interval, routine_interval
from muster_runtime.errors import AgreementError, CheckpointError, MusterError, PeerError, describe
from muster_runtime.hub import Peer

# How long ranks may stay in a save that has failed on another, before they are taken to be waiting for it.
STRAGGLER_SECONDS = 60.0


class Coordinator:
    _saves: Saves

    def __init__(
        self,
        claim: Claim,
        *,
        rank: int,
        world_size: int,
        token: str,
        startup_seconds: float,
        every: Every,
    ) -> None:
        self._claim = claim
        self._opening: Opening | None = None
        self._rank = rank
        self._world_size = world_size
        self._token = token
        self._every = every
        self._join_deadline = time.monotonic() + startup_seconds
        self._ranks: dict[Peer, int] = {}
        self._observers: set[Peer] = set()
        self._stage = "joining"  # then "restoring" and "training"
        self._verdict: bytes | None = None  # the message that ended the agreement
        self._arrivals: dict[int, Message] = {}
        self._notice: str | None = None
        self._countdown = Countdown()
        self._save_due = NEVER
        self._straggler_deadline = NEVER
        # A round chooses one target. It lasts until its save is over, which makes late answers stale.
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
                "restart": self._on_restart,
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
        if now >= self._straggler_deadline:
            fault = self._first_fault(list(self._arrivals.values()))
            assert fault
            why = f"a save failed on rank {fault['rank']} and left others waiting ({fault['message']})"
            self._conclude(encode("restart", reason=why))
        if now >= self._save_due:
            self._freeze()
        return min(self._save_due, self._straggler_deadline)

    def record_finish(self) -> None:
        """The one method for the main thread, which calls it once the ranks have nothing more to save."""
        if self._opening:
            with suppress(OSError, CheckpointError):
                self._opening.finish()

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
        elif self._verdict and self._stage != "joining":
            peer.send(encode("busy"))  # it has come for the job's next run
        elif hello["world_size"] != self._world_size or rank not in range(self._world_size):
            peer.send(encode("refused", reason=f"the host's world size is {self._world_size}"))
        elif rank in self._ranks.values() or self._stage != "joining":
            peer.send(encode("refused", reason=f"rank {rank} has joined already"))
        else:
            self._ranks[peer] = hello["rank"]
            peer.inbox.limit = MAX_MESSAGE_BYTES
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
        self._arrivals[rank] = {**arrival, "rank": rank}
        if arrival.get("fault") and arrival["where"]["point"] == "returned":
            patience = max(STRAGGLER_SECONDS, 3 * self._countdown.save_seconds)
            self._straggler_deadline = min(self._straggler_deadline, time.monotonic() + patience)
        if len(self._arrivals) == self._world_size:
            arrivals = [self._arrivals.pop(each) for each in range(self._world_size)]
            self._straggler_deadline = NEVER
            with self._concluding_on_errors():
                work = self._save if "step" in arrival["where"] else self._start
                self._release(work(arrival["where"]["point"], arrivals))

    def _release(self, release: Message) -> None:
        if "pieces" not in release:
            self._broadcast(encode("released", **release))
            return
        for peer, rank in self._ranks.items():
            peer.send(
                encode("released", **{**release, "pieces": release["pieces"][rank :: self._world_size]})
            )

    def _sums(self, arrivals: list[Message]) -> list[int]:
        """In the order of the pieces that `_release` dealt out."""
        count = sum(len(arrival["sums"]) for arrival in arrivals)
        return [arrivals[at % self._world_size]["sums"][at // self._world_size] for at in range(count)]

    def _start(self, point: str, arrivals: list[Message]) -> Message:
        """Does the host's share of the work at a meeting point, and returns what the ranks need next."""
        if point == "joined":
            self._stage = "restoring"
            self._opening = Opening(self._claim, arrivals)
            self._saves = Saves(self._opening.writer, self._claim.root, self._world_size)
            return self._opening.propose()
        assert self._opening
        if point == "summed":
            return self._opening.verify(self._sums(arrivals))
        if point == "restored":
            self._opening.restored()
        elif point == "declared":
            self._opening.repeat_seeds()
            return _common_declaration(arrivals)
        elif point == "ready":
            self._stage, chosen = "training", self._opening.chosen
            interval = routine_interval(self._every, chosen.save_seconds if chosen else None, first=True)
            self._save_due = time.monotonic() + interval
            return {"exit": self._notice is not None}
        return {}

    def _save(self, point: str, arrivals: list[Message]) -> Message:
        first, saves = arrivals[0], self._saves
        if fault := self._first_fault(arrivals):
            return self._save_failed(fault)
        try:
            if point == "begin":
                if not self._notice and all(arrival.get("needless") for arrival in arrivals):
                    return {}
                self._countdown.step_seconds = max(arrival["step_seconds"] for arrival in arrivals)
                required = any(arrival["required"] for arrival in arrivals)
                return saves.begin(
                    first["where"]["step"], first["facts"], required=required, again=first["again"]
                )
            if point == "returned" and any(arrival["pending"] for arrival in arrivals):
                if saves.required or self._notice:
                    return {}
                saves.released_at, self._save_due = time.monotonic(), NEVER
                return self._end_round({"background": True})
            if point == "synced":
                return saves.survey()
            if point == "summed":
                saves.commit(self._sums(arrivals))
                return self._committed()
        except OSError as error:
            return self._save_failed({"rank": self._rank, "message": describe(error), "of_store": True})
        return {}

    def _committed(self) -> Message:
        now, saves = time.monotonic(), self._saves
        self._countdown.save_seconds = max(self._countdown.save_seconds, now - saves.started_at)
        self._save_due = min(
            now + routine_interval(self._every, saves.held_up_seconds), self._countdown.last_call
        )
        if saves.released_at:
            return {}
        # Any commit serves a notice that came before it, even one that was begun for another reason.
        return self._end_round({"exit": not self._countdown.worth_training_on(now)})

    def _save_failed(self, fault: Message) -> Message:
        now, saves = time.monotonic(), self._saves
        retry_in = saves.failed(fault)
        self._save_due = min(
            now + retry_interval(saves.failures, saves.held_up_seconds), self._countdown.last_call
        )
        if saves.released_at:
            return {"fault": fault}
        leaving = not self._countdown.worth_training_on(now)
        if (saves.required or leaving) and retry_in is not None:
            return {"fault": fault, "retry_in": retry_in}
        return self._end_round({"fault": fault, "final": saves.required or leaving, "exit": leaving})

    def _end_round(self, release: Message) -> Message:
        self._offers = None
        return {**release, "ends_round": True}

    @staticmethod
    def _first_fault(arrivals: list[Message]) -> Message | None:
        """A store's fault comes first, since the other ranks' errors may only follow from it."""
        faults = [
            {**arrival["fault"], "rank": arrival["rank"]} for arrival in arrivals if arrival.get("fault")
        ]
        return max(faults, key=lambda fault: fault["of_store"], default=None)

    def _on_error(self, rank: int, message: Message) -> None:
        if message["of_checkpoint"] and self._opening:
            with self._concluding_on_errors():
                self._opening.restore_failed(message["message"])
        self._fail(PeerError(message["rank"], message["message"]))

    def _on_restart(self, rank: int, message: Message) -> None:
        self._conclude(encode("restart", reason=message["reason"], limit=message["limit"]))

    @contextmanager
    def _concluding_on_errors(self) -> Iterator[None]:
        try:
            yield
        except Restart as restart:
            self._conclude(encode("restart", reason=str(restart)))
        except CheckpointError as error:
            self._fail(error)
        except Exception as error:
            self._fail(CheckpointError(f"cannot use the checkpoint directory: {describe(error)}"))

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


def _common_declaration(arrivals: list[Message]) -> Message:
    """Rank 0's settings, and one fingerprint for each dataset even if the ranks hold different ones."""
    data, apart = dict(arrivals[0]["data"]), []
    for name in data:
        each = [arrival["data"].get(name) for arrival in arrivals]
        if len(set(each)) > 1:
            data[name] = hashlib.sha256(str(each).encode()).hexdigest()[:16]
            apart.append(name)
    return {"settings": arrivals[0]["settings"], "data": data, "apart": apart}
