"""Pickles state that holds tensors, for a process that may have another device."""

from __future__ import annotations

import io
from typing import Any

import torch


def pack(state: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def unpack(packed: bytes, device: torch.device) -> Any:
    """What was on the CPU stays there, and the rest goes to `device`."""

    def place(storage: Any, location: str) -> Any:
        return torch.serialization.default_restore_location(
            storage, "cpu" if location == "cpu" else str(device)
        )

    return torch.load(io.BytesIO(packed), map_location=place, weights_only=False)
