"""The shell script that activates a job's environment and runs its `setup`.

Conda itself is not called: it is slow to start, and seldom on the PATH of a service.
"""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from shlex import quote

from muster.agent.drivers.process.program import JobFaultError
from muster.protocol import Environment

USUAL_CONDA_ROOTS = (
    *("~/miniforge3", "~/miniconda3", "~/anaconda3", "~/mambaforge", "~/micromamba"),
    *("~/.local/share/mamba", "~/.conda", "/opt/conda"),
)
# Where the project's .venv does not work, uv would delete it through the link. Let it make its own.
_WITHOUT_BROKEN_VENV = (
    'if [ -L .venv ] && [ ! -e .venv/bin/python ] && [ -z "$UV_PROJECT_ENVIRONMENT" ]; then'
    ' unset UV_NO_SYNC; export UV_PROJECT_ENVIRONMENT="$PWD/.venv-of-job"; fi'
)


def setup_script(environment: Environment, variables: Mapping[str, str], directory: Path, dump: Path) -> str:
    """It leaves its variables in `dump` at any `exit`; and at its end, in case it has replaced that trap."""
    leave = f"/usr/bin/env -0 >|{quote(str(dump))}"
    lines = [f"trap {quote(leave)} EXIT"]
    if environment.conda:
        lines += _activate_conda(_find_conda(environment.conda, variables, directory))
    if environment.venv:
        lines += _activate_venv(on_this_host(environment.venv, variables, directory))
    if "UV_NO_SYNC" in environment.variables:
        lines.append(_WITHOUT_BROKEN_VENV)
    # In `eval`, so that bash's messages count lines from the user's first.
    return "; ".join([*lines, "set -eo pipefail", f"eval {quote(environment.setup or '')}", leave])


def on_this_host(path: str, variables: Mapping[str, str], directory: Path) -> Path:
    if path == "~" or path.startswith("~/"):
        path = variables.get("HOME", "/") + path[1:]
    return directory / path


def _activate_venv(prefix: Path) -> list[str]:
    if not (prefix / "bin").is_dir():
        raise JobFaultError(f"its virtual environment {prefix} does not exist there", 127)
    python = prefix / "bin" / "python"
    try:
        python.stat()
    except OSError as error:
        problem = "is closed to its account" if isinstance(error, PermissionError) else "does not exist"
        target = "" if (real := os.path.realpath(python)) == str(python) else f", since it links to {real}"
        raise JobFaultError(f"its interpreter {python} {problem} there{target}", 127) from None
    return ["unset PYTHONHOME", _export("VIRTUAL_ENV", prefix), _first_on_path(prefix)]


def _activate_conda(prefix: Path) -> list[str]:
    variables = {"CONDA_PREFIX": prefix, "CONDA_DEFAULT_ENV": prefix.name}
    with suppress(OSError, ValueError, TypeError, AttributeError):
        for file in sorted(prefix.glob("etc/conda/env_vars.d/*")):
            variables |= json.loads(file.read_bytes())
        variables |= json.loads((prefix / "conda-meta" / "state").read_bytes()).get("env_vars", {})
    # What `conda env config vars unset` leaves behind.
    exports = [_export(name, value) for name, value in variables.items() if str(value) != "***unset***"]
    hooks = sorted(prefix.glob("etc/conda/activate.d/*.sh"))
    return [_first_on_path(prefix), *exports, *(f". {quote(str(hook))}" for hook in hooks)]


def _find_conda(name: str, variables: Mapping[str, str], directory: Path) -> Path:
    is_path = "/" in name
    places = [on_this_host(name, variables, directory)] if is_path else _places(name, variables)
    for prefix in places:
        if (prefix / "conda-meta").is_dir():
            return prefix
    remedy = "" if is_path else "; give its full path, as `conda env list` shows it"
    raise JobFaultError(f"its conda environment {name[:200]} does not exist there{remedy}", 127)


def _places(name: str, variables: Mapping[str, str]) -> Iterator[Path]:
    """Where conda, mamba and micromamba would keep an environment of that name."""
    roots = [Path(root)] if (root := variables.get("MAMBA_ROOT_PREFIX")) else []
    for tool in ("conda", "mamba"):
        if found := shutil.which(tool, path=variables["PATH"]):
            roots.append(Path(found).resolve().parents[1])
    roots += [on_this_host(root, variables, Path()) for root in USUAL_CONDA_ROOTS]
    yield from (Path(folder, name) for folder in variables.get("CONDA_ENVS_PATH", "").split(":") if folder)
    yield from (root if name == "base" else root / "envs" / name for root in roots)
    with suppress(OSError):
        known = on_this_host("~/.conda/environments.txt", variables, Path()).read_text(errors="replace")
        yield from (Path(line) for line in known.splitlines() if Path(line).name == name)


def _export(name: str, value: object) -> str:
    return f"export {quote(f'{name}={value}')}"


def _first_on_path(prefix: Path) -> str:
    return f'export PATH={quote(str(prefix / "bin"))}:"$PATH"'
