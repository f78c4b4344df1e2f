"""Starting jobs."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from muster.cli.arguments import AsJson
from muster.cli.logs import follow
from muster.cli.output import exit_code, note, print_answer, print_json, summary
from muster.client import Client
from muster.errors import RefusedError
from muster.jobfile import read_job_file
from muster.objects import Job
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
    image: Annotated[str | None, Option(help="Run in this container image.")] = None,
    conda: Annotated[str | None, Option(metavar="NAME|PATH", help="Default: the one that is active.")] = None,
    venv: Annotated[str | None, Option(metavar="PATH", help="Default: the one that is active.")] = None,
    no_environment: Annotated[
        bool, Option("--no-environment", help="Use the nodes' PATH, and not yours.")
    ] = False,
    setup: Annotated[str | None, Option(metavar="SCRIPT", help="Run by bash on each node first.")] = None,
    require: Annotated[
        list[str] | None, Option(metavar="PATH", help="Must exist on the nodes; may repeat.")
    ] = None,
    secret: Annotated[
        list[str] | None, Option(metavar="NAME", help="One of your secrets; may repeat.")
    ] = None,
    resume_from: Annotated[
        str | None, Option(metavar="JOB", help="Start from this job's checkpoint.")
    ] = None,
    after: Annotated[
        list[str] | None, Option(metavar="JOB", help="Wait for it to succeed; may repeat.")
    ] = None,
    array: Annotated[str | None, Option(metavar="N[%K]", help="Run N copies, at most K at once.")] = None,
    webhook: Annotated[str | None, Option(metavar="URL", help="Call this when it ends.")] = None,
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
    inherits = not (conda or venv or image or no_environment)
    worker = {
        "replicas": size,
        "image": image,
        # The caller's shell has had its turn at `$$` already.
        "command": command[0] if _is_script(command) else [word.replace("$$", "$$$$") for word in command],
        "env": _variables(env or [], CALLERS_ENVIRONMENT if inherits else ()),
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
        **(_active_environment() if inherits else {"conda": _on_nodes(conda), "venv": _on_nodes(venv, True)}),
        "setup": setup,
        "required_paths": require,
        "secrets": secret,
        "resume_from": resume_from,
        "after": after,
        "array": array and _array(array),
        "webhook": webhook,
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
    jobs = client.submit_all(source, code=code, queue=queue, on_host=on_host or None)
    for warning in dict.fromkeys(warning for job in jobs for warning in job["warnings"]):
        note(f"warning: {warning}")
    if script := next(filter(None, map(_left_behind, jobs)), None):
        note(f"warning: the job names {script}, but nothing was uploaded; `--upload .` sends this directory.")
    if as_json:
        print_json(jobs if jobs[1:] else jobs[0])
    else:
        print(*(job["id"] for job in jobs), sep="\n")


def _left_behind(job: Job) -> str | None:
    """A file of this directory that the job's command names, and that its nodes will lack."""
    spec = job["spec"]
    if spec.get("code") or spec.get("workdir") or spec.get("setup"):
        return None
    roles = [role for role in spec["roles"].values() if spec.get("on_host") or not role.get("image")]
    commands = [role.get("command") or "" for role in roles]
    words = (word for each in commands for word in (each.split() if isinstance(each, str) else each))
    relative = (word for word in words if not word.startswith("/"))
    return next((word for word in relative if os.access(word, os.R_OK) and Path(word).is_file()), None)


def _attend(client: Client, job_id: int, *, logs_to_stderr: bool) -> Job:
    """Ctrl-C cancels, as it would a local command. Any other end of this process leaves the job running."""
    try:
        job = follow(client, job_id, sys.stderr if logs_to_stderr else sys.stdout)
    except KeyboardInterrupt:
        client.cancel(job_id)
        note(f"Cancelling job {job_id}. Press Ctrl-C again to leave without waiting.")
        note(summary(client.wait(job_id)))
        raise typer.Exit(130) from None
    note(summary(job))
    if job["array_size"]:
        note(f"`muster ps --array {job_id}` lists its members, and `muster logs {job_id}` prints their logs.")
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


def _array(text: str) -> dict[str, str | None]:
    if not (match := re.fullmatch(r"([0-9]+)(?:%([0-9]+))?", text)):
        raise RefusedError(
            f"--array takes a count, or 100%8 for at most 8 at once; not {text!r}. Indices start at 0."
        )
    return {"count": match[1], "max_running": match[2]}


def _active_environment() -> dict[str, str]:
    """Named in the spec, so that a node that lacks it says so, and does not run some other Python."""
    folders = os.environ.get("PATH", "").split(os.pathsep)
    active = {
        field: prefix
        for field, variable in (("venv", "VIRTUAL_ENV"), ("conda", "CONDA_PREFIX"))
        if (prefix := os.environ.get(variable)) and str(Path(prefix, "bin")) in folders
    }
    first = sorted(active, key=lambda field: folders.index(str(Path(active[field], "bin"))))[:1]
    return {field: active[field] for field in first}


def _on_nodes(environment: str | None, is_path: bool = False) -> str | None:
    """An upload leaves environments out, so a relative path means the one here."""
    if environment and (is_path or "/" in environment) and not environment.startswith("~"):
        return str(Path(environment).absolute())
    return environment


def _variables(given: list[str], inherited: Sequence[str]) -> dict[str, str]:
    variables = {name: os.environ[name] for name in inherited if name in os.environ}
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
