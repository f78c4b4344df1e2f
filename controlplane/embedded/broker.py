"""Celery's in-memory broker, woken by each message. Polling it would cost either latency or an idle CPU."""

import threading
from contextlib import suppress
from queue import Empty
from typing import Any

from kombu.transport import memory

_arrived = threading.Event()


class Channel(memory.Channel):
    def _put(self, queue: str, message: Any, **options: Any) -> None:
        super()._put(queue, message, **options)
        _arrived.set()


class Transport(memory.Transport):
    Channel = Channel

    def drain_events(self, connection: Any, timeout: float | None = None, **_: Any) -> None:
        """For the one worker of the process."""
        assert self.cycle is not None
        while True:
            _arrived.clear()
            with suppress(Empty):
                self.cycle.get(self._deliver)
                return
            if not _arrived.wait(timeout):
                raise TimeoutError
