"""The settings and data that decide a run's result, which a later attempt must not find changed."""

from __future__ import annotations

import inspect
import json
import math
import weakref
from typing import Any

import keras
from keras.src.backend.common import KerasVariable

from muster_runtime.fingerprint import fingerprint
from muster_runtime.trainers.keras.fit import Fit
from muster_runtime.trainers.keras.parts import Parts
from muster_runtime.trainers.keras.pipelines import Pipeline, sample_of

ARGUMENTS = ("epochs", "batch_size", "steps_per_epoch", "shuffle", "validation_split", "validation_freq")

_generators_used: weakref.WeakSet[Any] = weakref.WeakSet()


def settings(fit: Fit) -> dict[str, Any]:
    found = {name: fit.arguments.get(name) for name in ARGUMENTS}
    found["steps_per_execution"] = fit.batches_a_step
    if isinstance(optimizer := fit.model.optimizer, keras.optimizers.Optimizer):
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        found["optimizer"] = type(optimizer).__name__
        rate = getattr(optimizer, "_learning_rate", None)
        if isinstance(rate, KerasVariable):
            found["learning_rate"] = float(f"{float(keras.ops.convert_to_numpy(rate)):.6g}")
        elif rate is not None:
            found["learning_rate"] = _schedule(rate)
    plain: dict[str, Any] = json.loads(json.dumps(found, default=_plain))
    return plain


def has_trained(fit: Fit) -> bool:
    return bool(keras.ops.convert_to_numpy(getattr(fit.model.optimizer, "iterations", 0)))


def data(fit: Fit) -> dict[str, str | None]:
    given = fit.arguments
    train = [given["x"], given["y"], given.get("sample_weight")]
    if inspect.isgenerator(generator := given["x"]):
        # How far an earlier run had read ahead in it was a matter of timing.
        peeked = None if generator in _generators_used else fit.epoch_iterator.data_adapter._first_batches
        _generators_used.add(generator)
        train = [peeked]
    return {"train": _fingerprint(train), "eval": _fingerprint(given["validation_data"])}


def total_steps(fit: Fit, first_epoch: int) -> int | None:
    if not (batches := fit.epoch_iterator.num_batches):
        return None
    return math.ceil(int(batches) / fit.batches_a_step) * max(int(fit.arguments["epochs"]) - first_epoch, 0)


def _schedule(rate: Any) -> Any:
    try:
        return {"schedule": type(rate).__name__, **rate.get_config()}
    except Exception:  # a script's own schedule need not have a config
        return type(rate).__name__


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _fingerprint(value: Any) -> str | None:
    try:
        return fingerprint(_outline(value))
    except Exception:  # a script's data may be anything
        return None


def _outline(value: Any, depth: int = 3) -> Any:
    """Nested fingerprints, so that no array lies too deep for `fingerprint` to look at."""
    if isinstance(value, (list, tuple, dict)) and depth and len(value) <= 32:
        items = [value[key] for key in sorted(value)] if isinstance(value, dict) else value
        return [_outline(each, depth - 1) for each in items]
    if pipeline := Pipeline.of(value):
        return [fingerprint(each) for each in pipeline.outline()]
    if type(value).__name__ == "EagerTensor":
        return fingerprint(sample_of(value))
    if isinstance(value, keras.utils.PyDataset):
        contents = Parts(value).contents()
        return [
            value.num_batches,
            {name: each for name, each in contents.items() if "cache" not in name.lower()},
        ]
    return fingerprint(value)
