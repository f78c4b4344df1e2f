import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster_runtime import split_batch


@given(share=st.integers(1, 500), ranks=st.integers(1, 64), most=st.integers(1, 64))
def test_a_batch_that_divides_is_kept_exactly_in_the_fewest_passes(share, ranks, most):
    per_device, accumulation = split_batch(share * ranks, most, world_size=ranks, tolerance=0.1)
    assert per_device * accumulation == share
    assert per_device == max(size for size in range(1, most + 1) if share % size == 0)


def test_the_size_is_the_jobs_or_the_launchers(monkeypatch):
    assert split_batch(96) == (96, 1)
    for name, value in {"MUSTER_RANK": "1", "MUSTER_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert split_batch(96, 16) == (16, 3)
    for name, value in {"TORCHELASTIC_RUN_ID": "none", "RANK": "5", "WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    assert split_batch(96, 16) == (12, 1)


def test_a_size_that_does_not_divide_it_needs_a_tolerance():
    with pytest.raises(ValueError, match="256 cannot be split evenly among 7 processes"):
        split_batch(256, 16, world_size=7)
    assert split_batch(256, world_size=7, tolerance=0.05) == (37, 1)
    assert split_batch(256, 16, world_size=7, tolerance=0.05) == (12, 3)


@pytest.mark.parametrize(
    "wrong", [{"global_batch": 0}, {"max_per_device": 2.5}, {"world_size": -1}, {"tolerance": 5}]
)
def test_a_bad_argument_is_named(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} must be"):
        split_batch(**{"global_batch": 8} | wrong)
