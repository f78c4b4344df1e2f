"""A fingerprint tells another split from the same one, and is not upset by what does not matter."""

import random

import numpy
from hypothesis import given
from hypothesis import strategies as st

from muster_runtime.fingerprint import fingerprint


class Files:
    def __init__(self, folder, names):
        self.paths = [f"{folder}/{name}.jpg" for name in names]
        self.opened_at = random.random()
        self.cache = [random.random()] * len(names)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, at):
        raise AssertionError("a sample was fetched")


class Encodings:
    def __init__(self, rows):
        self.encodings = {"ids": numpy.array([[row, 0, 0] for row in rows])}
        self.count = len(rows)

    def __len__(self):
        return self.count


@given(st.integers(), st.integers(50, 5000), st.sampled_from([list, numpy.array, Encodings, "files"]))
def test_another_split_differs_and_the_same_split_does_not(seed, length, kind):
    def split(seed, folder):
        rows = random.Random(seed).sample(range(length), length * 4 // 5)
        return fingerprint(Files(folder, rows) if kind == "files" else kind(rows))

    assert split(seed, "/here") == split(seed, "/there") != split(f"not {seed}", "/here")


def test_another_processors_rounding_makes_no_difference():
    values = numpy.random.default_rng(0).normal(size=(1000, 20))
    assert fingerprint(values) == fingerprint(values * (1 + 1e-7)) != fingerprint(values[::-1])


def test_a_stream_is_not_read():
    stream = iter(range(3))
    assert (fingerprint(stream), next(stream)) == (None, 0)
