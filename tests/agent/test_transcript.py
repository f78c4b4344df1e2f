"""A pod's log, cut anywhere and read again from any earlier line."""

import json
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.agent.drivers.kubernetes.transcript import LONG_LINE, Transcript

REPORT = {"rank": 0, "phase": "training", "step": 7, "error": None, "notice": None}
REPORT |= {"active_at": 5e6, "saved_at": 5e6 - 30, "notice_at": None}
RELAYED = b"\x1emuster-report " + json.dumps(REPORT).encode() + b"\n"
LINES = [
    b"first\n",
    b"\n",
    b"10%\r" * (LONG_LINE // 3) + RELAYED,
    b"100%\n",
    b"not \x1e a report \xff\n",
    RELAYED,
    b"no newline",
]
LOG = b"".join(b"2026-01-01T00:00:00.%09dZ %s" % (number, line) for number, line in enumerate(LINES))
# Most of what can go wrong is near the two ends of the long line.
ENDS = st.integers(0, 150) | st.integers(0, len(LOG)) | st.integers(len(LOG) - 600, len(LOG))


@given(st.lists(st.tuples(ENDS, st.booleans())), st.integers(20, 2000))
def test_every_byte_is_kept_once_however_the_stream_breaks(breaks, block):
    with tempfile.TemporaryDirectory() as folder:
        transcript = Transcript(Path(folder))
        for end, agent_restarts in [*breaks, (len(LOG), False)]:
            transcript = Transcript(Path(folder)) if agent_restarts else transcript
            transcript.rewind()
            for start in range(0, end, block):
                transcript.feed(LOG[start : min(start + block, end)])
        transcript.finish()
        assert Path(folder, "log").read_bytes() == b"".join(LINES).replace(RELAYED, b"")
        assert transcript.progress.step == 7


def test_a_report_is_moved_onto_the_agents_clock(tmp_path):
    transcript = Transcript(tmp_path)
    stamp = datetime.fromtimestamp(time.time() - 100, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z ")
    before = time.monotonic()
    transcript.feed(stamp.encode() + RELAYED)
    assert before - 110 < transcript.progress.active_at < time.monotonic() - 99
    assert transcript.progress.active_at - transcript.progress.saved_at == pytest.approx(30)


def test_the_keepers_testimony_outlives_the_agent(tmp_path):
    testimony = b'{"evidence": {"catches_notice": true}, "cut_short": true}'
    Transcript(tmp_path).feed(b"2026-01-01T00:00:00.000000000Z \x1emuster-report " + testimony + b"\n")
    transcript = Transcript(tmp_path)
    assert transcript.testimony.cut_short and transcript.testimony.evidence.catches_notice
    assert transcript.progress is None


@pytest.mark.parametrize("report", [b"{", b"[]", b'{"rank": "../x"}', b'{"active_at": 1e999}'])
def test_the_kubelets_complaints_and_forged_reports_are_dropped(tmp_path, report):
    transcript = Transcript(tmp_path)
    transcript.feed(b"2026-01-01T00:00:00.000000000Z mine\x1emuster-report " + report + b"\n")
    transcript.feed(b"unable to retrieve container logs for containerd://0123456789abcdef")
    transcript.finish()
    assert ((tmp_path / "log").read_bytes(), transcript.progress) == (b"mine", None)
