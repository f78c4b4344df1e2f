"""What a trainer's script is told to do, and how it tells the test what happened."""

import json
import os
import signal
import sys
from pathlib import Path

from tests.support.waiting import wait_until

OPTIONS = json.loads(sys.argv[1])
RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ["WORLD_SIZE"])
# For the callback. None leaves the script without one.
CALLBACK = OPTIONS.get("callback", {})
# Four steps an epoch, of which the last is short.
SAMPLES, GLOBAL_BATCH = OPTIONS.get("samples", 42), 12
EPOCHS = OPTIONS.get("epochs", 3)
EVALUATION_BATCHES = 6


def say(event, **details):
    os.write(1, json.dumps({"event": event, **details}).encode() + b"\n")


def reach(moment):
    if moment == OPTIONS.get("notice_at"):
        os.kill(os.getpid(), signal.SIGTERM)
    if moment == OPTIONS.get("die_at"):
        os.kill(os.getpid(), signal.SIGKILL)
    if phase := OPTIONS.get("expect_phase", {}).pop(moment, None):
        report = Path(os.environ["MUSTER_REPORT_DIR"], f"{RANK}.json")
        wait_until(lambda: report.exists() and json.loads(report.read_text())["phase"] == phase, phase, 20)
        say("phase", phase=phase)
