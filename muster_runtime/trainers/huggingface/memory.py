"""What a script's objects remember as it trains: a callback's counter, a collator's generator."""

from __future__ import annotations

import copy
import os
import pickle
import random
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, Collection, Dict, Iterator, Mapping, Tuple

import numpy
import torch
from transformers import Seq2SeqTrainer, Trainer
from transformers.trainer_callback import ExportableState

from muster_runtime.trainers.huggingface.support import is_from_transformers, names_in, own_modules

Snapshot = Dict[str, Dict[str, Tuple[str, Any]]]

NUMBERS = (bool, int, float, numpy.number)
GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState)
DICTIONARIES = (dict, Counter, OrderedDict, defaultdict)
# More than this is the script's data, which it builds again.
MOST_ITEMS = 1_000_000


class Counters:
    """The generators of some objects, and those of their numbers that have changed since this was made.

    What has not changed is a setting, which may rightly differ in another attempt.
    """

    def __init__(self, owners: Mapping[str, object], ignore: Collection[tuple[str, str]] = ()) -> None:
        self._owners = {key: owner for key, owner in owners.items() if hasattr(owner, "__dict__")}
        self._ignore = ignore
        self._marks = {(key, name): self._mark(value) for key, name, value in self._attributes()}

    def snapshot(self) -> Snapshot:
        snapshot: Snapshot = {}
        for key, name, value in self._attributes():
            if isinstance(value, torch.Generator):
                kept = ("torch generator", value.get_state())
            elif isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
                kept = ("generator", copy.deepcopy(value))
            elif (mark := self._mark(value)) is None or mark == self._marks.get((key, name)):
                continue
            elif _has_state(value):
                kept = ("state dict", value.state_dict())
            else:
                kept = ("value", value)
            snapshot.setdefault(key, {})[name] = kept
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        for key in snapshot.keys() & self._owners.keys():
            attributes = vars(self._owners[key])
            for name, (kind, saved) in snapshot[key].items():
                attributes[name] = _restored(attributes.get(name), kind, saved)

    def _mark(self, value: Any) -> object:
        """Something that changes when the value does, or None for a value that is not kept."""
        return value if isinstance(value, NUMBERS) else None

    def _attributes(self) -> Iterator[tuple[str, str, Any]]:
        for key, owner in self._owners.items():
            for name, value in vars(owner).items():
                if (key, name) not in self._ignore:
                    yield key, name, value


class Memory(Counters):
    """Of the script's callbacks and modules, and of what its subclass adds to Trainer.

    It also keeps histories, tensors, and whatever else has a `state_dict`, such as an average of the model.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._weights = {each.data_ptr() for each in trainer.model.parameters() if _is_plain_tensor(each)}
        optimizer = trainer.optimizer
        self._saved_anyway = (optimizer, getattr(optimizer, "optimizer", None), trainer.lr_scheduler)
        owners: dict[str, object] = {"trainer": trainer}
        seen: Counter[str] = Counter()
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState) or not is_from_transformers(type(callback)):
                name = type(callback).__name__
                seen[name] += 1
                owners[f"{name} {seen[name]}"] = callback
        methods = (method for kind in (Trainer, Seq2SeqTrainer) for method in vars(kind).values())
        ignore = {("trainer", name) for method in methods for name in names_in(method)}
        for name, module in own_modules(trainer.model):
            owners[f"module {name}"] = module
            ignore |= {(f"module {name}", each) for each in vars(torch.nn.Module())}
        super().__init__(owners, ignore)

    def note_settings(self) -> None:
        """Takes the whole numbers and strings for settings, such as a rank that a callback has looked up."""
        for key, name, value in self._attributes():
            if isinstance(value, (int, str)):
                self._marks[key, name] = self._mark(value)

    def _mark(self, value: Any) -> object:
        if isinstance(value, torch.nn.Module):
            value = list(value.parameters())
        elif _has_state(value):
            return None if any(value is each for each in self._saved_anyway) else object()
        elif type(value) is str and os.sep in value:  # it is apt to name this host's files
            return None
        marks: list[Any] = []
        waiting = [value]
        for _ in range(MOST_ITEMS):
            if not waiting:
                return pickle.dumps(marks)
            item = waiting.pop()
            if _is_plain_tensor(item) and item.data_ptr() not in self._weights:
                marks.append(item.detach().sum().item())
            elif type(item) in DICTIONARIES and _pickles(getattr(item, "default_factory", None)):
                waiting += [*item, *item.values()]
            elif type(item) in (list, tuple, set, deque):
                waiting += item
            elif item is None or type(item) is str or isinstance(item, NUMBERS) or _is_plain_array(item):
                marks.append(item)
            else:
                break
        return None


def _restored(current: Any, kind: str, saved: Any) -> Any:
    """Changes the current value in place where it can, since the script may hold it too."""
    if kind == "torch generator":
        return (current if isinstance(current, torch.Generator) else torch.Generator()).set_state(saved)
    if kind == "state dict":
        if _has_state(current):
            current.load_state_dict(saved)
        return current
    saved = copy.deepcopy(saved)
    if type(current) is not type(saved):
        return saved
    if isinstance(current, random.Random):
        current.setstate(saved.getstate())
    elif isinstance(current, numpy.random.Generator):
        current.bit_generator.state = saved.bit_generator.state
    elif isinstance(current, numpy.random.RandomState):
        current.set_state(saved.get_state())
    elif isinstance(current, (list, deque)):
        current.clear()
        current.extend(saved)
    elif isinstance(current, (dict, set)):
        current.clear()
        current.update(saved)
    elif isinstance(current, torch.Tensor) and current.shape == saved.shape:
        current.detach().copy_(saved)
    else:
        return saved
    return current


def _has_state(value: Any) -> bool:
    """Datasets and loaders may have these too, but are put in their place by other means."""
    methods = all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict"))
    return methods and (isinstance(value, torch.nn.Module) or not hasattr(type(value), "__iter__"))


def _is_plain_tensor(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return False
    exotic = value.is_meta or value.is_quantized or "float8" in str(value.dtype) or hasattr(value, "ds_id")
    return not exotic and value.grad_fn is None


def _is_plain_array(value: Any) -> bool:
    return type(value) is numpy.ndarray and not value.dtype.hasobject and value.size <= MOST_ITEMS


def _pickles(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True
