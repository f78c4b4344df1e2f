"""Temporary changes to a trainer's objects, for the moments at which it calls no hook."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

from muster_runtime.errors import MusterError


@contextmanager
def overridden(target: Any, **replacements: Any) -> Iterator[None]:
    """Shadows attributes of one object, never of its class."""
    for name in replacements:
        if not hasattr(target, name):
            raise MusterError(
                f"this version of {type(target).__module__.partition('.')[0]} is not supported: "
                f"{type(target).__name__} has no {name}"
            )
    own = vars(target)
    before = {name: own[name] for name in replacements if name in own}
    own.update(replacements)
    try:
        yield
    finally:
        for name in replacements:
            del own[name]
        own.update(before)
