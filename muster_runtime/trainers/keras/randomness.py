"""The random generators that a Keras script, its data and its backend draw from."""

from __future__ import annotations

import pickle
import random
import sys
from typing import Any, Callable, Dict, Tuple

import keras
import numpy as np
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import global_seed_generator

from muster_runtime.hooks import seeds

# How to read a generator's state, and how to set it.
Access = Tuple[Callable[[], Any], Callable[[Any], object]]
States = Dict[str, bytes]


def capture(generators: dict[str, Access]) -> States:
    return {name: pickle.dumps(read(), protocol=4) for name, (read, _) in generators.items()}


def restore(generators: dict[str, Access], states: States) -> None:
    for name, (_, write) in generators.items():
        if name in states:
            write(pickle.loads(states[name]))


def global_generators(*, scripts: bool = True) -> dict[str, Access]:
    """`scripts` is false while a thread that reads data ahead of training may be drawing from those."""
    generators: dict[str, Access] = {"keras": (_keras_state, _set_keras_state)}
    if scripts:
        generators["python"] = (random.getstate, random.setstate)
        generators["numpy"] = (np.random.get_state, np.random.set_state)
    if torch := sys.modules.get("torch"):
        generators["torch"] = _of_torch(torch.get_rng_state, torch.set_rng_state)
        if torch.cuda.is_initialized():
            generators["cuda"] = _of_torch(torch.cuda.get_rng_state, torch.cuda.set_rng_state)
    context = sys.modules.get("tensorflow.python.eager.context")
    if context and (source := access(getattr(context.context(), "_rng", None))):
        generators["tensorflow"] = source  # which seeds its operations, once the script has set a seed
    for name, stream in seeds.streams.items():
        if scripts or name != "numpy.random":
            generators[name] = (stream.getstate, stream.setstate)
    return generators


def access(value: Any) -> Access | None:
    """None unless the value is a random generator."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator):
        return _of_torch(value.get_state, value.set_state)
    return None


def _of_torch(read: Callable[[], Any], write: Callable[[Any], object]) -> Access:
    return lambda: read().numpy(), lambda state: write(sys.modules["torch"].from_numpy(state))


def _keras_state() -> Any:
    generator = global_state.get_global_attribute("global_seed_generator")
    return None if generator is None else keras.ops.convert_to_numpy(generator.state)


def _set_keras_state(state: Any) -> None:
    if state is not None:
        before = random.getstate()  # Keras makes its generator on first use, and draws to seed it
        global_seed_generator().state.assign(state)
        random.setstate(before)
