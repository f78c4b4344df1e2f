"""Which of a job's earlier runs a new one continues, if any.

To start afresh by mistake costs time, but to take another run's checkpoint gives a wrong result.
"""

from __future__ import annotations

import fcntl
import os
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Sequence

from muster_runtime.errors import CheckpointError, SupersededError
from muster_runtime.runs.identity import Identity, is_whole_command
from muster_runtime.runs.records import Holder, Run, folder_of, read_runs


def take_up(root: Path, identity: Identity, replicas: int) -> Run:
    """The run that `identity` continues, or a new one, recorded as this process's."""
    me = Holder.this_process()
    with _one_at_a_time():
        runs = read_runs(root)
        own = [run for run in runs if run.holder and run.holder.job == me.job]
        if any(run.holder and run.holder.attempt > me.attempt for run in own):
            raise SupersededError(f"attempt {me.attempt} has been superseded: a later one has used {root}")
        for run in same_command(runs, identity, me):
            assert run.identity
            run.identity = run.identity._replace(arguments=identity.arguments)
            run.write()
        number = runs[-1].number + 1 if runs else 1
        run = match(runs, identity, me) or Run(folder_of(root, number), number)
        run.identity, run.holder, run.whole_command = identity, me, is_whole_command()
        run.first_replicas = own[0].first_replicas if own else replicas
        run.folder.mkdir(parents=True, exist_ok=True)
        run.write()
        return run


def same_command(runs: Sequence[Run], identity: Identity, me: Holder) -> Sequence[Run]:
    """All the runs, if this process can only be theirs with other arguments, such as the time of day."""
    commands = {run.identity and run.identity[:2] for run in runs}
    command = commands.pop() if len(commands) == 1 else None
    if not command or command[0] != identity.script or command[1] == identity.arguments:
        return []
    if any(run.holder and run.holder.shares_attempt_with(me) for run in runs):
        return []
    # After a finished command, a shell may have gone on to its next: a seed that it has not done yet.
    last = runs[-1]
    return runs if not last.finished or last.whole_command or _is_inherited(last, me) else []


def match(runs: Sequence[Run], identity: Identity, me: Holder) -> Run | None:
    free = [run for run in runs if is_free(run, me)]
    if exact := [run for run in free if run.identity == identity]:
        return exact[0]
    twin = next((run for run in free if run.identity and run.identity[:4] == identity[:4]), None)
    if twin and _outlives_its_settings(twin, me):
        return twin
    saved = [run for run in free if run.has_checkpoints]
    if unrecorded := [run for run in saved if run.identity is None]:
        return unrecorded[0]
    if saved and all(_is_inherited(run, me) for run in runs):
        if len(saved) > 1:
            raise CheckpointError(
                f"the job that this one resumes from trained {len(saved)} times, and this run is like none "
                "of those. To go on with one, give it the same script, arguments and settings"
            )
        return saved[0]
    alike = [run for run in saved if _may_be(run, identity, me)]
    if not alike:
        return None
    # It is next in turn and only its call has moved, as in `if resuming: train(True) else: train()`.
    if alike == free and len(free) == 1 and alike[0].identity and alike[0].identity[:2] == identity[:2]:
        return alike[0]
    raise _doubt(alike)


def is_free(run: Run, me: Holder) -> bool:
    """Within one attempt, a run is taken up again only after its process has failed, as in a retry loop."""
    if run.holder is None or not run.holder.shares_attempt_with(me):
        return True
    return not run.finished and (run.holder.pid == me.pid or not _is_alive(run.holder.pid))


def _outlives_its_settings(run: Run, me: Holder) -> bool:
    """After a command that finished or failed, a shell may have written the settings of its next run."""
    if run.holder and run.holder.shares_attempt_with(me):
        return False
    return not run.finished or run.whole_command or _is_inherited(run, me)


def _may_be(run: Run, identity: Identity, me: Holder) -> bool:
    """Whether an earlier attempt of this job left it unfinished, in the same turn of the same script."""
    assert run.identity and run.holder
    if run.finished or _is_inherited(run, me) or run.holder.shares_attempt_with(me):
        return False
    return (run.identity.script, run.identity.loops) == (identity.script, identity.loops)


def _is_inherited(run: Run, me: Holder) -> bool:
    return run.holder is not None and run.holder.job != me.job


def _is_alive(pid: int) -> bool:
    return Path(f"/proc/{pid}").exists()


def _doubt(runs: Sequence[Run]) -> CheckpointError:
    folders = " or ".join(str(run.folder) for run in runs[:5])
    return CheckpointError(
        f"cannot tell whether this run continues the one in {folders}: the job trains more than once, and "
        "the script, its arguments, its settings or the place of the call have changed. Keep those the same "
        "in every attempt, or give each run a checkpoint_dir of its own"
    )


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    """For runs that a replica starts side by side. Its report folder is local, so locks work there."""
    try:
        descriptor = os.open(os.environ["MUSTER_REPORT_DIR"], os.O_RDONLY)
    except (KeyError, OSError):
        yield
        return
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile would hold it on
        os.close(descriptor)
