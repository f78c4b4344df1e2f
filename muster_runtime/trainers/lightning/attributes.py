"""The state that scripts keep in plain attributes, which Lightning's checkpoints leave out.

Examples are a list of each step's outputs, the best score so far, a metric's sums, a sampler's generator,
and whether a layer is in training mode. Only what has changed since training began is saved.
"""

from __future__ import annotations

import random
import sys
import zlib
from collections import deque
from functools import lru_cache
from itertools import islice
from typing import Any, Dict, Iterable, Iterator, NamedTuple, Tuple

import torch

from muster_runtime.runs.identity import is_users_file

SCALARS = (type(None), bool, int, float, str, bytes)
CONTAINERS = (list, tuple, set, deque, dict)
# A large container or array is judged by this many of its items.
SAMPLE = 64
DEPTH = 3
# PyTorch's and Lightning's own bookkeeping.
BOOKKEEPING = frozenset(
    {
        "_parameters",
        "_buffers",
        "_modules",
        "_current_fx_name",
        "_metric_attributes",
        "_param_requires_grad_state",
        "_hparams",
        "_hparams_initial",
        "_trainer",
        "trainer",
    }
)

Values = Dict[Tuple[str, str], Any]


class Holder(NamedTuple):
    """The attributes of one object, under a name that is the same in every attempt."""

    name: str
    attributes: dict[str, Any]
    small_only: bool = False  # a dataset's lists and tensors are its samples, or a cache of them


class Attributes:
    def __init__(self) -> None:
        self._holders: dict[str, Holder] = {}
        self._outlines: Values = {}
        self._changed: set[tuple[str, str]] = set()

    def watch(self, holders: Iterable[Holder]) -> None:
        for holder in holders:
            self._holders[holder.name] = holder
            for name, value in _candidates(holder):
                self._outlines[holder.name, name] = _outline(value)

    def changes(self) -> Values:
        """The values themselves, so pickle them before training goes on."""
        values: Values = {}
        for holder in self._holders.values():
            changed = {
                name: value for name, value in _candidates(holder) if self._has_changed(holder, name, value)
            }
            for name in _savable(holder, changed):
                self._changed.add((holder.name, name))
                value = changed[name]
                values[holder.name, name] = _GeneratorState.of(value) if _is_generator(value) else value
        return values

    def _has_changed(self, holder: Holder, name: str, value: Any) -> bool:
        key = holder.name, name
        return key in self._changed or key not in self._outlines or self._outlines[key] != _outline(value)

    def restore(self, values: Values) -> None:
        for (owner, name), value in values.items():
            if holder := self._holders.get(owner):
                self._changed.add((owner, name))
                holder.attributes[name] = _refilled(holder.attributes.get(name), value)


def holders_in(name: str, thing: Any, *, small_only: bool = False, depth: int = DEPTH) -> Iterator[Holder]:
    """An object, and the helpers of the script's own classes that it holds, such as a running average."""
    attributes = getattr(thing, "__dict__", None)
    if not isinstance(attributes, dict):
        return
    yield Holder(name, attributes, small_only)
    for key, value in attributes.items():
        if depth and key not in BOOKKEEPING and _is_helper(type(value)):
            yield from holders_in(f"{name}.{key}", value, small_only=small_only, depth=depth - 1)


@lru_cache(maxsize=None)
def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (file is not None and is_users_file(file))


def _is_helper(kind: type) -> bool:
    """A subclass of a framework's class is saved by the framework, or watched under a name of its own."""
    return all(is_users_class(base) or base.__module__ in ("builtins", "abc") for base in kind.__mro__) and (
        is_users_class(kind)
    )


def is_small(value: Any) -> bool:
    return isinstance(value, (*SCALARS, _GeneratorState)) or _is_generator(value)


def _candidates(holder: Holder) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in list(holder.attributes.items()) if name not in BOOKKEEPING]


def _savable(holder: Holder, changed: dict[str, Any]) -> list[str]:
    """Beside something that cannot be saved, such as an open file, a flag may say that it has been made."""
    names = [
        name
        for name, value in changed.items()
        if _is_generator(value) or ((is_small(value) or not holder.small_only) and _is_plain(value))
    ]
    if len(names) == len(changed):
        return names
    flags = SCALARS if holder.small_only else bool
    return [name for name in names if name == "training" or not isinstance(changed[name], flags)]


class _GeneratorState(NamedTuple):
    state: Any

    @classmethod
    def of(cls, generator: Any) -> _GeneratorState:
        if hasattr(generator, "bit_generator"):
            return cls(generator.bit_generator.state)
        return cls(generator.getstate() if isinstance(generator, random.Random) else generator.get_state())

    def put_in(self, generator: Any) -> None:
        if hasattr(generator, "bit_generator"):
            generator.bit_generator.state = self.state
        elif isinstance(generator, random.Random):
            generator.setstate(self.state)
        else:
            generator.set_state(self.state)


def _is_generator(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    kinds = (numpy.random.Generator, numpy.random.RandomState) if numpy else ()
    return type(value) in (torch.Generator, random.Random, *kinds)


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy and type(value) is numpy.ndarray and not value.dtype.hasobject)


def _is_plain(value: Any, depth: int = 6) -> bool:
    if isinstance(value, CONTAINERS):
        # A default factory, or a class made inside a function, may not pickle.
        factory = getattr(value, "default_factory", None)
        known = type(value).__module__ in ("builtins", "collections") and factory in (
            None,
            *SCALARS,
            *CONTAINERS,
        )
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return known and depth > 0 and all(_is_plain(item, depth - 1) for item in items)
    number = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    return type(value) in (*SCALARS, torch.Tensor) or number or _is_array(value)


class _Same:
    """Equal to another only for the very same object, which it keeps alive so that its id is not reused."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.thing is other.thing


def _outline(value: Any, depth: int = 2) -> Any:
    """Something cheap that differs once the value has been replaced or changed in place."""
    if isinstance(value, SCALARS):
        return value
    if _is_generator(value):
        return object()  # equal to nothing, since a generator is there to be drawn from
    if isinstance(value, torch.Tensor):
        return _Same(value), 0 if value.is_inference() else value._version
    if _is_array(value):
        return _Same(value), zlib.crc32(value.flat[:: max(value.size // SAMPLE**2, 1)].tobytes())
    if isinstance(value, CONTAINERS) and depth:
        items = value.values() if isinstance(value, dict) else value
        sample = islice(items, 0, None, max(len(value) // SAMPLE, 1))
        return len(value), [_outline(item, depth - 1) for item in sample]
    return _Same(value)


def _refilled(present: Any, saved: Any) -> Any:
    """Changes the present value in place where it can, since others may refer to it."""
    if isinstance(saved, _GeneratorState):
        if _is_generator(present):
            saved.put_in(present)
    elif type(present) is not type(saved):
        return saved
    elif isinstance(saved, list):
        present[:] = saved
    elif isinstance(saved, (dict, set)):
        present.clear()
        present.update(saved)
    elif _is_array(saved) and (present.shape, present.dtype) == (saved.shape, saved.dtype):
        present[...] = saved
    else:
        return saved
    return present
