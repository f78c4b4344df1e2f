"""Finds the places where a script's callbacks and model can keep state.

Keras gives callbacks no way to save theirs. They keep it in attributes, in closures and in globals.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any, Callable, Iterator

import keras
from keras.src.backend.common import KerasVariable

from muster_runtime.runs.identity import is_users_file

DEPTH = 6
# A longer list holds values, and is not searched for objects.
FEW = 32
SCALARS = (bool, int, float, str, type(None))
# Keras sets the first two, and the others belong to TensorBoard's profiler in this process.
NOT_STATE = {"params", "_model", "_is_tracing", "_profiler_started"}
NOT_SETTINGS = {"name", "built", "stop_training", "stop_evaluating", "training"}


@dataclass
class Place:
    """`owner` is the object whose attribute or item this is."""

    owner: Any
    value: Any
    put: Callable[[Any], object]


def name_callbacks(callbacks: list[Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for callback in callbacks:
        name = type(callback).__name__
        while name in named:
            name += "+"
        named[name] = callback
    return named


def find_places(model: Any, callbacks: list[Any]) -> dict[str, Place]:
    """Their names are the same in every attempt."""
    search = _Search()
    for name, callback in name_callbacks(callbacks).items():
        ours = type(callback).__module__.startswith("muster_runtime.")
        if not ours and not isinstance(callback, keras.callbacks.ProgbarLogger):
            search.within(callback, name, DEPTH)
    search.within_layer(model, "model")
    return search.places


def holds_variables(value: Any) -> bool:
    kinds: list[type] = [KerasVariable, keras.layers.Layer, keras.optimizers.Optimizer, keras.metrics.Metric]
    if tf := sys.modules.get("tensorflow"):
        kinds += [tf.Variable, tf.random.Generator]
    if torch := sys.modules.get("torch"):
        kinds += [torch.optim.Optimizer]
    return isinstance(value, (*kinds, keras.random.SeedGenerator))


def is_users(kind: type) -> bool:
    return _is_users_module(kind.__module__)


@lru_cache(maxsize=None)
def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or (bool(file) and is_users_file(str(file)))


def is_searched(value: Any) -> bool:
    """Whether an object's attributes are places."""
    known = isinstance(value, (keras.callbacks.Callback, keras.utils.PyDataset)) or is_users(type(value))
    return known and hasattr(value, "__dict__") and not holds_variables(value)


class _Search:
    def __init__(self) -> None:
        self.places: dict[str, Place] = {}
        self._seen: dict[int, Any] = {}
        self._layers: set[int] = set()

    def within(self, value: Any, name: str, depth: int) -> None:
        if not depth or isinstance(value, SCALARS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            self._within_function(value, name, depth)
        elif isinstance(value, MethodType):
            self.within([value.__self__, value.__func__], name, depth)
        elif isinstance(value, partial):
            self.within([value.func, *value.args, *value.keywords.values()], name, depth)
        elif isinstance(value, (list, tuple, dict)) and len(value) <= FEW:
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if holds_variables(item):
                    self.places[f"{name}[{key!r}]"] = Place(value, item, lambda _: None)
                self.within(item, f"{name}[{key!r}]", depth - 1)
        elif is_searched(value):
            for key in [key for key in vars(value) if key not in NOT_STATE]:
                self._add(value, vars(value), key, f"{name}.{key}", depth)
            for kind in filter(is_users, type(value).__mro__):
                for key, method in vars(kind).items():
                    if isinstance(method, FunctionType):
                        self.within(method, f"{kind.__name__}.{key}", depth)

    def within_layer(self, layer: Any, name: str) -> None:
        """A callback may set a layer's rate or freeze it, and a GAN has optimizers of its own."""
        self._layers.add(id(layer))
        for key, value in list(vars(layer).items()):
            if key == "_trainable":
                self.places[f"{name}.trainable"] = Place(layer, value, partial(_set_trainable, layer))
            elif key.startswith("_") or key in NOT_SETTINGS:
                continue
            elif isinstance(value, SCALARS) or holds_variables(value):
                self.places[f"{name}.{key}"] = Place(layer, value, partial(vars(layer).__setitem__, key))
            elif isinstance(value, (list, tuple, dict)):
                self.within(value, f"{name}.{key}", 1)
        # Building a Sequential puts an input layer first, which must not change the others' numbers.
        inner = layer._flatten_layers(include_self=False, recursive=False)
        for number, each in enumerate(
            each for each in inner if not isinstance(each, keras.layers.InputLayer)
        ):
            if id(each) not in self._layers:
                self.within_layer(each, f"{name}/{number}")

    def _within_function(self, function: FunctionType, name: str, depth: int) -> None:
        code = function.__code__
        if not is_users_file(code.co_filename):
            return
        for key, cell in zip(code.co_freevars, function.__closure__ or ()):
            try:
                value = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
            self.places[f"{name}:{key}"] = Place(cell, value, partial(setattr, cell, "cell_contents"))
            self.within(value, f"{name}:{key}", depth - 1)
        for key in sorted(set(_names_in(code)) & set(function.__globals__)):
            self._add(None, function.__globals__, key, f"{function.__module__}:{key}", depth)

    def _add(self, owner: Any, attributes: dict[str, Any], key: str, name: str, depth: int) -> None:
        self.places[name] = Place(owner, attributes[key], partial(attributes.__setitem__, key))
        self.within(attributes[key], name, depth - 1)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _set_trainable(layer: Any, trainable: bool) -> None:
    """Unlike the property, leaves the layer's own layers as they are."""
    vars(layer)["_trainable"] = trainable
    for variable in layer._trainable_variables:
        variable.trainable = trainable
