"""Sends logs to the server by byte offset, so that sending twice is harmless."""

from collections.abc import Mapping
from pathlib import Path

from muster.agent.connection import Connection
from muster.files import size_of
from muster.protocol import MAX_LOG_BATCH, LogBatch, LogChunk

SMALLEST_SHARE = 16 * 1024


class LogShipper:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stored: dict[str, int] = {}
        self._unwanted: set[str] = set()

    def ship(self, logs: Mapping[str, Path]) -> set[str]:
        """Sends one batch, shared fairly. Returns the keys of the logs that the server is still behind on."""
        self._stored = {key: self._stored.get(key, 0) for key in logs}
        self._unwanted &= logs.keys()
        sizes = {key: size_of(path) for key, path in logs.items()}
        if behind := self._behind(sizes):
            share = max(MAX_LOG_BATCH // len(behind), SMALLEST_SHARE)
            chunks = [self._chunk(key, logs[key], share) for key in behind[: MAX_LOG_BATCH // share]]
            for key, size in self._connection.send_logs(LogBatch(chunks=chunks)).sizes.items():
                if size is None:
                    self._unwanted.add(key)
                else:
                    self._stored[key] = size
        return set(self._behind(sizes))

    def _behind(self, sizes: Mapping[str, int]) -> list[str]:
        behind = [
            key for key, size in sizes.items() if size > self._stored[key] and key not in self._unwanted
        ]
        return sorted(behind, key=self._stored.__getitem__)

    def _chunk(self, key: str, path: Path, limit: int) -> LogChunk:
        with path.open("rb") as file:
            file.seek(self._stored[key])
            data = file.read(limit)
        if len(data) == limit:  # cut between lines, so that the server sees any secret whole
            data = data[: data.rfind(b"\n") + 1] or data
        return LogChunk(key=key, offset=self._stored[key], data=data)
