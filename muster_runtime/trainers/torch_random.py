"""The random generators that a PyTorch script draws from."""

from __future__ import annotations

import hashlib
import pickle
import random
import sys

import torch


class RandomState:
    """Their state at the moment when this was made. It can be pickled."""

    def __init__(self) -> None:
        numpy = sys.modules.get("numpy")
        self._python = random.getstate()
        self._numpy = numpy.random.get_state() if numpy else None
        self._cpu = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy"].random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._cuda is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(self._cuda)

    def digest(self) -> bytes:
        """Of the generators that a data loader may draw from."""
        states = pickle.dumps((self._python, self._numpy)) + bytes(self._cpu.tolist())
        return hashlib.sha256(states).digest()
