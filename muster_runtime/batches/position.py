"""How far a run has come through its data."""

from __future__ import annotations

from typing import Any

from muster_runtime.runs.identity import identify_loops


class Position:
    """Counts epochs over all of a handler's loaders. `state` is what a checkpoint keeps."""

    def __init__(self, saved: dict[str, Any] | None) -> None:
        # `turns` has, for each epoch so far, the values of the script's loops as it began.
        self.state: dict[str, Any] = saved or {"turns": [], "batches": 0, "complete": False}
        self._next: int | None = None

    @property
    def epoch(self) -> int:
        return max(len(self.state["turns"]) - 1, 0)

    def skip_finished_epochs(self) -> None:
        self._next = self.epoch

    def begin_epoch(self) -> tuple[int, int | None]:
        """Its number, and the batch to start from. None means that an earlier attempt has done it all."""
        turn, turns = identify_loops(from_a_head=True), self.state["turns"]
        epoch = self._first_epoch(turn) if self._next is None else self._next
        self._next = epoch + 1
        if epoch >= len(turns):
            turns.append(turn)
            self.state.update(batches=0, complete=False)
        return epoch, self.state["batches"] if epoch == self.epoch else None

    def hand_out(self, *, last: bool) -> None:
        self.state.update(batches=self.state["batches"] + 1, complete=last)

    def _first_epoch(self, turn: str) -> int:
        """A resumed script may loop from epoch 0, or work out for itself where to start."""
        turns: list[str] = self.state["turns"]
        if turn in turns:
            return turns.index(turn)
        return len(turns) if self.state["complete"] and len(set(turns)) == len(turns) else 0
