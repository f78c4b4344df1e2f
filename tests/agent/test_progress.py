import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.agent.progress import read_progress, stalled_since
from muster.protocol import Progress, Watch
from muster.terminal import colours_only, one_line


def write(folder, rank, **fields):
    (folder / f"{rank}.json").write_text(json.dumps({"rank": rank, "error": None, "notice": None, **fields}))


def test_a_replicas_processes_are_read_as_one(tmp_path):
    write(tmp_path, 4, phase="finished", step=9, saved_step=9)
    write(
        tmp_path,
        5,
        phase="saving",
        step=9,
        notice="SIGTERM",
        notice_at=3,
        error={"rank": 4, "message": "a\0b"},
    )
    progress = read_progress(tmp_path)
    assert (progress.phase, progress.saved_step, progress.notice_at) == ("saving", 9, 3)
    assert (progress.error, progress.error_is_own) == ("a b", True)


@pytest.mark.parametrize(
    "content",
    ["", "[1]", "[" * 10**5, '{"rank": 0}', '{"rank": 0, "error": 3, "notice": null}']
    + [
        f'{{"rank": 0, "error": null, "notice": null, {bad}}}'
        for bad in ('"step": -1', '"active_at": NaN', '"phase": "?"')
    ],
    ids=range(8),
)
def test_a_report_that_makes_no_sense_is_ignored(tmp_path, content):
    (tmp_path / "0.json").write_text(content)
    assert read_progress(tmp_path) is None


@pytest.mark.parametrize(
    ("fields", "timeout", "idle", "stalled"),
    [
        ({}, None, 1799, False),
        ({}, None, 1801, True),
        ({"step_seconds": 600}, None, 11_000, False),
        ({"step_seconds": 600}, None, 12_001, True),
        ({"step_seconds": 600}, 60, 61, True),
        *[({"phase": phase}, 60, 10**6, False) for phase in ("starting", "saving", "paused", "finished")],
    ],
)
def test_a_stall_is_judged_from_the_step_time(fields, timeout, idle, stalled):
    progress = Progress(**{"phase": "training", "active_at": 5, **fields})
    assert stalled_since(progress, Watch(hang_timeout=timeout), 5 + idle) == (5 if stalled else None)


@given(st.text(st.sampled_from("\x1b[]0;m2J\x07\x9b\r\na")))
def test_text_cannot_give_orders_to_a_terminal(text):
    assert one_line(text).isprintable()
    assert re.sub(r"\x1b\[[0-9;]*m|[\r\n]", "", colours_only(text)).isprintable()


def test_a_log_keeps_its_colours():
    assert colours_only("\x1b]0;title\x07\x1b[2J\x1b[31mred\x1b[0m\r") == "\x1b[31mred\x1b[0m\r"
