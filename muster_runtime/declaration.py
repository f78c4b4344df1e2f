"""Whether a run that resumes has the settings and the data that it had."""

from __future__ import annotations

from typing import Any, Mapping


def differences(saved: Mapping[str, Any], settings: Mapping[str, Any], data: Mapping[str, Any]) -> list[str]:
    """Clauses for a message. What only one side knows of is no difference."""
    before = saved.get("settings", {})
    changed = [
        f"its {name} was {before[name]!r} and is now {value!r}"
        for name, value in settings.items()
        if name in before and repr(before[name]) != repr(value)
    ]
    before = saved.get("data", {})
    return changed + [
        f"its {name} data are not the same samples in the same order"
        for name, value in data.items()
        if value and before.get(name) and before[name] != value
    ]
