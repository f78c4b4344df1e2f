"""Passes a cloud's termination notice on to the server."""

import logging
import time
from collections.abc import Callable

from muster.protocol import LeaveCause, Leaving
from muster_runtime.platforms import Notice

POLL_SECONDS = 1.0
# A poll that fails looks like a notice withdrawn, so a notice stands until its time is well past.
LINGER_SECONDS = 120.0
logger = logging.getLogger(__name__)


def watch_platform(poll: Callable[[], Notice | None], announce: Callable[[Leaving | None], None]) -> None:
    stands_until = None
    while True:
        notice, now = poll(), time.monotonic()
        if notice:
            if stands_until is None:
                logger.warning("This machine is going away: %s", notice.detail)
                announce(
                    Leaving(cause=LeaveCause.PLATFORM, detail=notice.detail, deadline=now + notice.seconds)
                )
            stands_until = now + notice.seconds + LINGER_SECONDS
        elif stands_until is not None and now > stands_until:
            stands_until = None
            announce(None)
        time.sleep(POLL_SECONDS)
