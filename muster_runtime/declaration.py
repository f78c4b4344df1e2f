"""Whether a run that resumes has the settings and the data that it had, and what follows if not."""

from __future__ import annotations

import json
import logging
from typing import Any, Mapping

from muster_runtime.errors import RunChangedError
from muster_runtime.gang import Gang
from muster_runtime.sizes import SizeLimit, batch_is_fixed

logger = logging.getLogger(__name__)


def declare(gang: Gang, world_size: int, settings: Mapping[str, Any], data: Mapping[str, Any]) -> bool:
    """Records them for later attempts, and returns whether the process should go on."""
    agreed = gang.compare(json.loads(json.dumps(settings, default=repr)), dict(data))
    if agreed is None:
        return False
    gang.facts.update(settings=agreed["settings"], data=agreed["data"])
    if agreed["apart"] and batch_is_fixed():
        reason = f"its ranks hold different {agreed['apart'][0]} data, as after an unseeded split"
        gang.limit_sizes(SizeLimit([world_size], reason))
    resumed = gang.resumed
    found = "; ".join(_differences(resumed.facts, agreed)) if resumed else ""
    if not resumed or not found:
        return True
    resized = resumed.world_size != world_size
    if resumed.inherited or (resized and not batch_is_fixed()):
        logger.warning("Going on from %s, though %s", resumed.directory, found)
        return True
    if resized:
        return gang.go_back(SizeLimit([resumed.world_size], found))
    raise RunChangedError(
        f"this run cannot go on from {resumed.directory}: {found}. Make the script choose the same "
        "in every attempt, or start a job with resume_from to go on regardless"
    )


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """What only one side knows of is no difference."""
    settings, data = before.get("settings", {}), before.get("data", {})
    return [
        f"its {name} was {settings[name]!r} and is now {value!r}"
        for name, value in now["settings"].items()
        if name in settings
        and json.dumps(settings[name], sort_keys=True) != json.dumps(value, sort_keys=True)
    ] + [
        f"its {name} data are not the same samples in the same order"
        for name, value in now["data"].items()
        if value and data.get(name) and data[name] != value
    ]
