"""How the server and the agent write their own logs: plain, or as JSON lines with MUSTER_LOG_FORMAT=json."""

import json
import logging
import os
from datetime import UTC, datetime

from muster.errors import RefusedError
from muster.terminal import one_line


class PlainFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {record.levelname} {record.name}: {one_line(record.message)}"


class JsonFormatter(logging.Formatter):
    """A record's `fields`, given through `extra`, become keys of their own."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def formatter() -> logging.Formatter:
    formatters = {"plain": PlainFormatter, "json": JsonFormatter}
    if (chosen := os.environ.get("MUSTER_LOG_FORMAT", "").lower() or "plain") not in formatters:
        raise RefusedError("MUSTER_LOG_FORMAT must be plain or json.")
    return formatters[chosen]()
