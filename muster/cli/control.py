"""Changing a job."""

from typing import Annotated

from typer import Argument, Option

from muster.cli.arguments import AsJson, JobId, seconds
from muster.cli.output import print_json, summary
from muster.client import Client
from muster.errors import RefusedError
from muster.objects import Job
from muster.units import format_duration


def cancel(
    job: JobId,
    force: Annotated[bool, Option("--force", help="Kill it at once, with no grace.")] = False,
    as_json: AsJson = False,
) -> None:
    """End a job."""
    _show(Client().cancel(job, force=force), as_json)


def preempt(job: JobId, as_json: AsJson = False) -> None:
    """Let a job save, then put it back in line."""
    _show(Client().preempt(job), as_json)


def suspend(job: JobId, as_json: AsJson = False) -> None:
    """Let a job save, then keep it out of line until it is resumed."""
    _show(Client().suspend(job), as_json)


def resume(job: JobId, as_json: AsJson = False) -> None:
    """Put a suspended job back in line."""
    _show(Client().resume(job), as_json)


def scale(
    job: JobId,
    replicas: Annotated[str, Argument(metavar="N|auto", help="A size in its range, or auto to unpin it.")],
    role: Annotated[str | None, Option(help="Default: the role that has a range.")] = None,
    as_json: AsJson = False,
) -> None:
    """Pin a job at a size."""
    if replicas != "auto" and not replicas.isdecimal():
        raise RefusedError(f"The size must be a number or auto, not {replicas!r}.")
    _show(Client().scale(job, None if replicas == "auto" else int(replicas), role=role), as_json)


def priority(
    job: JobId,
    value: Annotated[int, Argument(metavar="N", help="Higher goes first.")],
    as_json: AsJson = False,
) -> None:
    """Change a job's priority."""
    _show(Client().set_priority(job, value), as_json)


def extend(
    job: JobId, by: Annotated[str, Argument(metavar="TIME", help="Such as 12h.")], as_json: AsJson = False
) -> None:
    """Add to a job's time limit. For admins."""
    extended = Client().extend(job, seconds("TIME", by))
    if as_json:
        print_json(extended)
    else:
        print(f"Job {job} may now run for {format_duration(extended['time_limit'] or 0)} in all.")


def _show(job: Job, as_json: bool) -> None:
    if as_json:
        print_json(job)
    else:
        print(summary(job))
