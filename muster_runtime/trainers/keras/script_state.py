"""Saves what the script's callbacks have changed since training began, and puts it back.

What has not changed is left to the new attempt, whose paths and settings may rightly differ.
"""

from __future__ import annotations

import csv
import hashlib
import io
import os
import pickle
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from types import BuiltinFunctionType, FunctionType
from typing import Any, Callable

import keras
import numpy as np

from muster_runtime.trainers.keras import randomness
from muster_runtime.trainers.keras.places import (
    Place,
    find_places,
    holds_variables,
    is_searched,
    is_users,
    name_callbacks,
)

# The packages whose objects are plain values. Others', such as a tracker's run, belong to one process.
PLAIN = {
    *("builtins", "collections", "datetime", "decimal", "fractions", "itertools", "pathlib", "random"),
    *("argparse", "types", "numpy", "ml_dtypes", "pandas", "torch", "jax", "jaxlib"),
}
LARGE_ARRAY = 1 << 22
LARGE_FILE = 1 << 24


@dataclass
class Changes:
    """By place: its pickled value and whether the object is still the first, and each open file's bytes."""

    values: dict[str, tuple[bytes, bool]] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)


class ScriptState:
    def __init__(self, model: Any, callbacks: list[Any]) -> None:
        self._model, self._callbacks = model, callbacks
        self._first = {name: (place.value, _digest(place.value)) for name, place in self.places().items()}

    def places(self) -> dict[str, Place]:
        return find_places(self._model, self._callbacks)

    def capture(self) -> Changes:
        changes = Changes()
        for name, place in self.places().items():
            value = place.value
            first, digest = self._first.get(name, (self, None))
            if (content := _read(value)) is not None:
                changes.files[name] = content
            elif (value is not first or _digest(value) != digest) and (pickled := _dump(value, _Plain)):
                changes.values[name] = (pickled, value is first)
        return changes

    def restore(self, changes: Changes, wanted: Callable[[Place], bool]) -> None:
        places = self.places()
        for name, (pickled, in_place) in changes.values.items():
            if place := places.get(name) or self._new_attribute(name, places):
                value = pickle.loads(pickled)
                if wanted(place) and not (in_place and _refill(place.value, value)):
                    place.put(value)
        for name, content in changes.files.items():
            if name in places and _read(places[name].value) is not None:
                _rewrite(places[name], content)

    def _new_attribute(self, name: str, places: dict[str, Place]) -> Place | None:
        """One that a callback first set in an epoch that this attempt has passed over."""
        owner_name, _, key = name.rpartition(".")
        if owner_name in places:
            owner = places[owner_name].value
        elif not (owner := name_callbacks(self._callbacks).get(owner_name)):
            return None
        return (
            Place(owner, None, lambda value: vars(owner).update({key: value})) if is_searched(owner) else None
        )


class _Plain(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, FunctionType, BuiltinFunctionType)):
            return NotImplemented
        kind = type(value)
        plain = kind.__module__.partition(".")[0] in PLAIN or is_users(kind) or kind.__name__ == "EagerTensor"
        if (
            not plain
            or holds_variables(value)
            or isinstance(value, (keras.callbacks.Callback, keras.utils.PyDataset))
        ):
            raise pickle.PicklingError
        return NotImplemented


class _Sampled(_Plain):
    """For telling whether a value has changed, without reading all of a dataset that it holds."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.size > LARGE_ARRAY:
            return bytes, (value.flat[:: value.size // 4096 | 1].tobytes(),)
        return super().reducer_override(value)


def _dump(value: Any, pickler: type[_Plain]) -> bytes | None:
    """None for what is not a plain value."""
    buffer = io.BytesIO()
    try:
        pickler(buffer, protocol=4).dump(value)
    except Exception:  # a script's object may be anything
        return None
    return buffer.getvalue()


def _digest(value: Any) -> bytes | None:
    pickled = None if is_searched(value) else _dump(value, _Sampled)
    return pickled and hashlib.sha256(pickled).digest()


def _refill(target: Any, value: Any) -> bool:
    """Changes the object itself if it can, since the script may know it by other names."""
    if type(target) is not type(value):
        return False
    if isinstance(target, (list, deque)):
        target.clear()
        target.extend(value)
    elif isinstance(target, (dict, set)):
        target.clear()
        target.update(value)
    elif isinstance(target, np.ndarray) and target.shape == value.shape and target.flags.writeable:
        target[...] = value
    elif (generator := randomness.access(target)) and (saved := randomness.access(value)):
        generator[1](saved[0]())
    else:
        return False
    return True


def _read(file: Any) -> bytes | None:
    """What a log that is open for writing holds so far."""
    if not isinstance(file, (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)) or file.closed:
        return None
    raw = getattr(getattr(file, "buffer", file), "raw", None)  # a compressed file has none
    if not (isinstance(raw, io.FileIO) and raw.writable() and isinstance(raw.name, (str, Path))):
        return None
    file.flush()
    path, opened = Path(raw.name), os.fstat(raw.fileno())
    still_there = path.is_file() and os.path.samestat(path.stat(), opened)
    return path.read_bytes() if still_there and opened.st_size <= LARGE_FILE else None


def _rewrite(place: Place, content: bytes) -> None:
    """This attempt has emptied the file by opening it, or the last wrote more to it after it had saved."""
    file, owner = place.value, place.owner
    is_csv_logger = isinstance(owner, keras.callbacks.CSVLogger)
    path = Path(file.name)
    if "a" in file.mode and not is_csv_logger and not content.startswith(path.read_bytes()):
        return  # the rest may be another job's
    path.write_bytes(content)
    file.seek(0, io.SEEK_END)
    if is_csv_logger and owner.keys is not None:  # or it would write its heading again
        owner.writer = csv.DictWriter(file, ["epoch", *owner.keys], delimiter=owner.sep)
