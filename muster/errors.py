import sys
from typing import NoReturn

from muster.terminal import one_line


class MusterError(Exception):
    """A failure that its message fully explains to a user."""

    exit_code = 1


class RefusedError(MusterError):
    """The input is at fault, so trying again unchanged will not help."""

    exit_code = 2


class UnreachableError(MusterError):
    """The server did not answer, or could not; trying again may help."""


def exit_with(error: Exception) -> NoReturn:
    message = (
        f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
    )
    print(f"muster: {one_line(message)}", file=sys.stderr)
    sys.exit(getattr(error, "exit_code", MusterError.exit_code))
