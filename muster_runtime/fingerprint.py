"""A short digest of which samples a dataset holds, and in which order.

It looks at how the dataset is built and never fetches a sample, since that may draw random numbers or
be slow. It errs towards sameness: a difference stops a job.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sized
from pathlib import PurePath
from typing import Any

SAMPLES = 64
VALUES_OF_A_SAMPLE = 16
DEPTH = 6


def fingerprint(dataset: Any) -> str | None:
    """None if there is nothing to go by."""
    try:
        outline = _outline(dataset, SAMPLES, DEPTH)
    except Exception:  # a user's object may be anything, and is not at fault for that
        return None
    return None if outline is None else hashlib.sha256(ascii(outline).encode()).hexdigest()[:16]


def _outline(value: Any, count: int, depth: int) -> Any:
    if isinstance(value, float):
        return f"{round(value, 3) + 0.0:.0e}"  # coarse, since another processor may round otherwise
    if isinstance(value, (str, os.PathLike)):
        text = str(value)
        return PurePath(text).name if text.startswith("/") else text[:200]  # a folder may move with the job
    if isinstance(value, (int, bytes, range)):
        return value[:200] if isinstance(value, bytes) else value
    if value is None or depth == 0:
        return None
    if isinstance(value, Mapping):
        names = sorted((name for name in value if isinstance(name, (str, int))), key=str)
        return [_outline(value[names[at]], count, depth - 1) for at in _spread(len(names), SAMPLES)]
    if isinstance(value, (list, tuple)):
        # A short list is likelier a set of columns than a column.
        each = count if len(value) <= 8 else VALUES_OF_A_SAMPLE
        return [len(value), *(_outline(value[at], each, depth - 1) for at in _spread(len(value), count))]
    package = type(value).__module__.partition(".")[0]
    if package == "pandas":
        return _outline(value.iloc[_spread(len(value), count)].to_numpy().tolist(), count, depth)
    if package == "datasets" and hasattr(value, "_indices"):
        return _outline_table(value, count, depth)
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        return _outline_array(value, count, depth)
    return _outline_columns(value, count, depth) if isinstance(value, Sized) else None


def _outline_array(array: Any, count: int, depth: int) -> Any:
    if not array.shape:
        return _outline(array.tolist(), count, depth - 1)
    rows = (array[at : at + 1].reshape(-1) for at in _spread(len(array), count))
    values = [row[:: max(len(row) // VALUES_OF_A_SAMPLE, 1)].tolist() for row in rows]
    return [tuple(array.shape), *(_outline(row, VALUES_OF_A_SAMPLE, depth) for row in values)]


def _outline_table(dataset: Any, count: int, depth: int) -> Any:
    """A Hugging Face dataset, read beneath its transforms. Its own fingerprint can be random."""
    rows = _spread(len(dataset), count)
    if dataset._indices is not None:
        rows = [dataset._indices.column(0)[row].as_py() for row in rows]
    return [len(dataset), _outline([dataset.data.slice(row, 1).to_pylist() for row in rows], count, depth)]


def _outline_columns(dataset: Any, count: int, depth: int) -> Any:
    """Its length, and the attributes that hold something for each sample or are datasets themselves."""
    length = len(dataset)
    columns = {
        name: value
        for name, value in getattr(dataset, "__dict__", {}).items()
        if "cache" not in name.lower() and (name in ("dataset", "datasets") or _is_column(value, length))
    }
    return [length, _outline(columns, count, depth)]


def _is_column(value: Any, length: int) -> bool:
    parts = list(value.values())[:8] if isinstance(value, Mapping) else value
    if isinstance(parts, (list, tuple)) and 0 < len(parts) <= 8 and _has_length(parts[0], length):
        return True
    return _has_length(value, length)


def _has_length(value: Any, length: int) -> bool:
    scalar = isinstance(value, (str, bytes)) or getattr(value, "shape", None) == ()
    return isinstance(value, Sized) and not scalar and len(value) == length


def _spread(length: int, count: int) -> list[int]:
    """Up to `count` places, evenly spaced."""
    count = min(count, length)
    return [at * length // count for at in range(count)]
