"""Under `ddp_spawn` the script's process trains nothing: it starts the ranks and waits for them."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterator

from torch.multiprocessing import ProcessExitedException

from muster_runtime import hooks
from muster_runtime.environment import notice_signal
from muster_runtime.runs import identity
from muster_runtime.termination import TerminationConfig
from muster_runtime.trainers.lightning.package import is_built_in


def spawns(trainer: Any) -> bool:
    return is_built_in(trainer.strategy.launcher, "_MultiProcessingLauncher")


def for_spawned_ranks(function: Callable[..., Any]) -> Callable[..., Any]:
    """Those have no script on their stack, and must be known by this process's call and its seed."""
    return partial(_call_as, identity.identify_run(alone=False), hooks.seeded, function)


def _call_as(
    run: identity.Identity,
    seeded: tuple[str, int] | None,
    function: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    identity.of_parent, hooks.seeded = run, seeded
    return function(*args, **kwargs)


@contextmanager
def relaying_notices(trainer: Any) -> Iterator[None]:
    """Passes a notice on to the ranks, and exits as they do."""
    launcher = trainer.strategy.launcher
    parent, noticed, restart_code = os.getpid(), False, TerminationConfig().restart_code

    def relay(number: int, _frame: object) -> None:
        nonlocal noticed
        noticed = True
        if os.getpid() == parent:  # a forked rank has this handler too, until it sets its own
            launcher.kill(number)

    previous = signal.signal(notice_signal(), relay)
    try:
        yield
    except ProcessExitedException as error:
        if not noticed and error.exit_code != restart_code:
            raise
        noticed = True
    finally:
        signal.signal(notice_signal(), previous)
    if noticed:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(restart_code)
