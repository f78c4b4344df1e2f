"""Starting jobs."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from muster.cli.logs import follow
from muster.cli.output import AsJson, exit_code, note, print_answer, print_json, summary
from muster.client import Client, Object
from muster.errors import RefusedError
from muster.jobfile import read_job_file
from muster.units import about_memory, counted

# What makes `python` on another node mean the caller's Python.
CALLERS_ENVIRONMENT = ("PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "LD_LIBRARY_PATH")


def run(
    command: Annotated[
        list[str], Argument(metavar="-- COMMAND", help="One quoted word with spaces is run by sh.")
    ],
    replicas: Annotated[str, Option("--replicas", "-n", metavar="N|MIN:MAX", help="How many workers.")] = "1",
    gpus: Annotated[str | None, Option(metavar="G", help="GPUs for each replica; may be a fraction.")] = None,
    cpus: Annotated[str | None, Option(metavar="N", help="CPUs for each replica.")] = None,
    memory: Annotated[str | None, Option(metavar="Q", help="Memory for each replica, such as 16Gi.")] = None,
    gpu_memory: Annotated[str | None, Option(metavar="Q", help="Memory needed on each GPU.")] = None,
    gpu_model: Annotated[list[str] | None, Option(help="As `muster nodes` shows it; may repeat.")] = None,
    node_label: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Only nodes with it.")] = None,
    tolerate: Annotated[list[str] | None, Option(metavar="TAINT", help="Also nodes with this taint.")] = None,
    framework: Annotated[
        str | None, Option(metavar="F", help="Whose variables to set, such as pytorch.")
    ] = None,
    name: Annotated[str | None, Option(help="Default: the script's name.")] = None,
    queue: Annotated[str | None, Option(help="Default: the queue named default.")] = None,
    priority: Annotated[int | None, Option(help="Higher goes first.")] = None,
    env: Annotated[
        list[str] | None, Option("--env", "-e", metavar="NAME[=VALUE]", help="May repeat.")
    ] = None,
    checkpoints: Annotated[bool, Option("--checkpoints", help="It saves on notice and resumes.")] = False,
    retries: Annotated[int | None, Option(help="How often to retry its own failures.")] = None,
    time_limit: Annotated[str | None, Option(metavar="TIME", help="Running time, such as 2h.")] = None,
    signal: Annotated[str | None, Option(help="The notice to stop. Default: SIGTERM.")] = None,
    grace: Annotated[str | None, Option(metavar="TIME", help="From the notice to SIGKILL.")] = None,
    restart_code: Annotated[int | None, Option(help="The exit code that asks for a restart.")] = None,
    start_timeout: Annotated[str | None, Option(metavar="TIME", help="For all replicas to register.")] = None,
    hang_timeout: Annotated[str | None, Option(metavar="TIME", help="Restart after no step.")] = None,
    silence_timeout: Annotated[str | None, Option(metavar="TIME", help="Restart after no output.")] = None,
    workdir: Annotated[
        Path | None, Option(help="Run in this directory of the nodes; upload nothing.")
    ] = None,
    wait_for_nodes: Annotated[
        bool, Option("--wait-for-nodes", help="Queue it even if no node could hold it.")
    ] = False,
    suspend: Annotated[bool, Option("--suspend", help="Submit it suspended.")] = False,
    detach: Annotated[
        bool, Option("--detach", "-d", help="Print the job's id and leave it running.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Upload this directory, run a command on the cluster, and stream its logs."""
    size = _size(replicas)
    worker = {
        "replicas": size,
        # The caller's shell has had its turn at `$$` already.
        "command": command[0] if _is_script(command) else [word.replace("$$", "$$$$") for word in command],
        "env": _variables(env or []),
        "resources": {
            "gpu": gpus,
            "cpu": cpus,
            "memory": memory,
            "gpu_memory": gpu_memory,
            "gpu_model": gpu_model,
        },
        "node_labels": node_label and dict(pair.partition("=")[::2] for pair in node_label),
        "tolerations": tolerate,
    }
    spec: dict[str, Any] = {
        "name": name or _name_of(command),
        "framework": framework,
        "queue": queue,
        "priority": priority,
        "checkpoints": checkpoints or isinstance(size, dict),
        "retries": retries,
        "time_limit": time_limit,
        "termination": {"signal": signal, "grace": grace, "restart_code": restart_code},
        "start_timeout": start_timeout,
        "hang_timeout": hang_timeout,
        "silence_timeout": silence_timeout,
        "workdir": workdir and str(workdir.absolute()),
        "wait_for_nodes": wait_for_nodes,
        "suspend": suspend,
        "roles": {"worker": worker},
    }
    client = Client()
    job = client.submit(spec, code=None if workdir else _upload(client, Path.cwd()))
    if detach:
        print_json(job if as_json else job["id"])
        return
    note(f"Submitted job {job['id']}: {client.url}/jobs/{job['id']}/")
    job = _attend(client, job["id"], logs_to_stderr=as_json)
    if as_json:
        print_json(job)
    raise typer.Exit(exit_code(job))


def submit(
    file: Annotated[
        Path,
        Argument(metavar="FILE", allow_dash=True, help="A job spec or a Kubeflow manifest; - for stdin."),
    ],
    on_host: Annotated[
        bool, Option("--on-host", help="Run commands as processes, without their images.")
    ] = False,
    queue: Annotated[str | None, Option(help="In place of the file's queue.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Submit nothing; say when it would start.")] = False,
    upload: Annotated[Path | None, Option(metavar="DIR", help="Upload this directory and run in it.")] = None,
    as_json: AsJson = False,
) -> None:
    """Submit the jobs in a file, and print their ids."""
    source = read_job_file(file)
    client = Client()
    if dry_run:
        print_answer(client.dry_run(source, queue=queue, on_host=on_host or None), as_json)
        return
    code = _upload(client, upload) if upload else None
    answer = client.submit(source, code=code, queue=queue, on_host=on_host or None)
    jobs = answer.get("results", [answer])
    for warning in dict.fromkeys(warning for job in jobs for warning in job["warnings"]):
        note(f"warning: {warning}")
    if as_json:
        print_json(answer.get("results", answer))
    else:
        print(*(job["id"] for job in jobs), sep="\n")


def _attend(client: Client, job_id: int, *, logs_to_stderr: bool) -> Object:
    """Ctrl-C cancels, as it would a local command. Any other end of this process leaves the job running."""
    try:
        job = follow(client, job_id, sys.stderr if logs_to_stderr else sys.stdout)
    except KeyboardInterrupt:
        client.cancel(job_id)
        note(f"Cancelling job {job_id}. Press Ctrl-C again to leave without waiting.")
        note(summary(client.wait(job_id)))
        raise typer.Exit(130) from None
    note(summary(job))
    return job


def _upload(client: Client, directory: Path) -> str:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress

    from muster.workdir import select

    selection = select(directory)
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), DownloadColumn(binary_units=True))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Packing", total=selection.size)
        digest = client.upload(
            selection,
            lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total),
        )
    files = sum(not path.is_dir() for path in selection.paths)
    note(f"Uploaded {counted(files, 'file')} ({about_memory(selection.size)}) from {selection.root}.")
    return digest


def _size(text: str) -> str | dict[str, str]:
    if not (match := re.fullmatch(r"([0-9]+)(?::([0-9]+))?", text)):
        raise RefusedError(f"-n takes a number, or a range such as 2:8; not {text!r}.")
    return {"min": match[1], "max": match[2]} if match[2] else text


def _variables(given: list[str]) -> dict[str, str]:
    variables = {name: os.environ[name] for name in CALLERS_ENVIRONMENT if name in os.environ}
    for item in given:
        name, has_value, value = item.partition("=")
        if not has_value and name not in os.environ:
            raise RefusedError(f"--env {name}: it is not set here; write {name}=VALUE.")
        variables[name] = value if has_value else os.environ[name]
    return {name: value.replace("$$", "$$$$") for name, value in variables.items()}


def _is_script(command: list[str]) -> bool:
    return len(command) == 1 and bool(re.search(r"\s", command[0])) and not os.access(command[0], os.X_OK)


def _name_of(command: list[str]) -> str:
    words = " ".join(command).split() or ["job"]
    script = next((word for word in words if word.endswith((".py", ".sh"))), words[0])
    return re.sub(r"[^\w.-]", "", Path(script).stem)[:60] or "job"
