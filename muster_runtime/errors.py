"""What the runtime raises. Bad arguments and settings are plain ValueError or TypeError."""

from __future__ import annotations

import errno

# What a store that is full, read-only or away answers. Such faults pass.
STORE_FAULTS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EROFS,
    errno.EIO,
    errno.ESTALE,
    errno.ENOTCONN,
    errno.ETIMEDOUT,
)


class MusterError(RuntimeError):
    pass


class AgreementError(MusterError):
    """The ranks could not find each other, or are not running the same loop."""


class CheckpointError(MusterError):
    """The checkpoint directory cannot be used."""


class SupersededError(CheckpointError):
    """A later attempt has taken the checkpoint directory over."""


class RunChangedError(CheckpointError):
    """The script has other settings or data than its checkpoint had."""


class PeerError(MusterError):
    """Another rank failed first."""

    def __init__(self, rank: int, message: str) -> None:
        super().__init__(rank, message)
        self.rank = rank
        self.message = message

    def __str__(self) -> str:
        return f"rank {self.rank} failed: {self.message}"


def describe(error: BaseException) -> str:
    """The exception in a few lines, short enough for a message or a report."""
    text = str(error)
    return f"{type(error).__name__}: {text[:2000]}" if text else type(error).__name__


def causes(error: BaseException) -> list[BaseException]:
    """The exception, and those that led to it."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    return chain
