"""How a process learns that it is about to be stopped, and how it should exit."""

from __future__ import annotations

from typing import Callable

from muster_runtime.environment import number_from_environment
from muster_runtime.platforms import AwsWatcher, AzureWatcher, GceWatcher

DEFAULT_RESTART_CODE = 42


class TerminationConfig:
    """Fields left out take the preset's value; the plain constructor is the default preset.

    termination_watcher_function: polled every second from a thread. It gives notice by returning
        something true: a `Notice` if it knows how long is left. The signal is a notice as well.
    restart_code: the exit code after the last save. By default the job's, else 42.
    time_till_termination: seconds from a notice to the end, which are spent training. With a watcher
        it describes the watcher's notices, and the signal means "stop now".
    """

    def __init__(
        self,
        termination_watcher_function: Callable[[], object] | None = None,
        restart_code: int | None = None,
        time_till_termination: float | None = None,
    ) -> None:
        if termination_watcher_function is not None and not callable(termination_watcher_function):
            raise TypeError(
                f"termination_watcher_function must be callable: {termination_watcher_function!r}"
            )
        if restart_code is None:
            restart_code = number_from_environment("MUSTER_RESTART_CODE", int, DEFAULT_RESTART_CODE)
        if not isinstance(restart_code, int) or not 0 <= restart_code <= 255:
            raise ValueError(f"restart_code must be an exit code from 0 to 255, not {restart_code!r}")
        seconds = 0 if time_till_termination is None else time_till_termination
        if not isinstance(seconds, (int, float)) or not 0 <= seconds < float("inf"):
            raise ValueError(f"time_till_termination must be a number of seconds, 0 or more, not {seconds!r}")
        self.termination_watcher_function = termination_watcher_function
        self.restart_code = restart_code
        self.time_till_termination = seconds

    @classmethod
    def gce(
        cls, *, restart_code: int | None = None, time_till_termination: float | None = None
    ) -> TerminationConfig:
        """Google Compute Engine's preemption and host maintenance notices."""
        return cls(
            GceWatcher(),
            143 if restart_code is None else restart_code,
            GceWatcher.GPU_MAINTENANCE_SECONDS if time_till_termination is None else time_till_termination,
        )

    @classmethod
    def aws(
        cls, *, restart_code: int | None = None, time_till_termination: float | None = None
    ) -> TerminationConfig:
        """EC2 Spot interruption notices."""
        seconds = AwsWatcher.INTERRUPTION_SECONDS if time_till_termination is None else time_till_termination
        return cls(AwsWatcher(), restart_code, seconds)

    @classmethod
    def azure(
        cls, *, restart_code: int | None = None, time_till_termination: float | None = None
    ) -> TerminationConfig:
        """Azure's scheduled events."""
        seconds = AzureWatcher.HORIZON_SECONDS if time_till_termination is None else time_till_termination
        return cls(AzureWatcher(), restart_code, seconds)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"TerminationConfig({fields})"
