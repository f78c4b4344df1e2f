from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster import units

SUFFIXES = {"e0": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "e3": 1000}


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2.7Gi", 2_899_102_925),
        ("2899102924800m", 2_899_102_925),
        ("129e6", 129_000_000),
        ("1E", 10**18),
        ("1E3", 1000),
        ("+.5Ki", 512),
        ("5.k", 5000),
    ],
)
def test_memory_follows_kubernetes_grammar_and_rounds_up(text, size):
    assert units.parse_memory(text) == size


@pytest.mark.parametrize(("text", "milli"), [("3920m", 3920), ("0.1", 100), ("1e-3", 1), ("1u", 1), ("0", 0)])
def test_cpu_is_read_in_thousandths(text, milli):
    assert units.parse_milli(text) == milli


@pytest.mark.parametrize(
    "text", ["", "4GB", "4 Gi", "1K", "1gi", "1,5", "1e", "1e3Ki", "-1", "nan", "8Ei", "٣"]
)
def test_what_kubernetes_would_not_take_is_refused(text):
    with pytest.raises(ValueError, match=r"not a quantity|negative|more than any machine"):
        units.parse_memory(text)


@pytest.mark.parametrize(("text", "meant"), [("100m", "100Mi"), ("16", "16Mi or 16Gi"), ("16000", "16000Mi")])
def test_memory_that_no_job_fits_in_is_queried_as_a_missing_unit(text, meant):
    with pytest.raises(ValueError, match=f"did you mean {meant}"):
        units.parse_memory(text)


@given(st.decimals(0, 10**6, places=4), st.sampled_from(sorted(SUFFIXES)))
def test_a_quantity_is_exact(number, suffix):
    exact = number * SUFFIXES[suffix]
    assert Decimal(0) <= units.parse_memory(f"{number:f}{suffix}") - exact < 1


@given(st.integers(0, 2**61), st.integers(0, 10**12), st.integers(0, 10**11))
def test_what_is_written_reads_back_the_same(size, milli, milliseconds):
    assert units.parse_memory(units.format_memory(size)) == size
    assert units.parse_milli(str(units.format_milli(milli))) == milli
    assert units.parse_duration(units.format_duration(milliseconds / 1000)) == milliseconds / 1000


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("1h30m", 5400), ("1h 30m", 5400), ("250ms", 0.25)]
)
def test_durations(text, seconds):
    assert units.parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "1:30", "1 week", "-5s", "3651d", "1" * 100])
def test_what_is_not_a_duration_is_refused(text):
    with pytest.raises(ValueError, match=r"not a duration|longer than"):
        units.parse_duration(text)


def test_amounts_in_words():
    assert (units.about_memory(3 << 29), units.about_duration(3725)) == ("1.5 GiB", "1h 2m")
    assert (units.counted(1, "GPU"), units.counted(1200, "GPU")) == ("1 GPU", "1,200 GPUs")
    assert (units.listed("abc"), units.listed("abcd", most=2)) == ("a, b and c", "a, b and 2 more")
