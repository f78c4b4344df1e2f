import sys
from pathlib import Path

from muster.errors import RefusedError

MAX_BYTES = 1 << 20


def read_job_file(name: str | Path) -> bytes:
    """Reads `-` as stdin. Of a file that is too long, reads just enough for that to be seen."""
    try:
        with sys.stdin.buffer if str(name) == "-" else Path(name).open("rb") as source:
            return source.read(MAX_BYTES + 1)
    except OSError as error:
        raise RefusedError(f"Cannot read {name}: {error.strerror}.") from None
