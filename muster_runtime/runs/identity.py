"""What tells one run from another, and is the same for it in every attempt.

Arguments and variables may hold secrets, so only their digests are kept.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
import linecache
import os
import re
import sys
import sysconfig
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any, Iterator, NamedTuple, Sequence

from muster_runtime import hooks

# Variables that shells and launchers set, which say where a run is and not which it is.
_PLACE_VARIABLES = re.compile(
    r"_|SHLVL|(OLD)?PWD|\w*PATH|\w*(RANK|WORLD_SIZE|_NUM_THREADS|_VISIBLE_DEVICES)|ROLE_NAME|MAKE\w*|MFLAGS"
    r"|(MUSTER|MASTER|TORCH|TORCHELASTIC|NCCL|GLOO|ACCELERATE|OMPI|PMIX?|HYDRA|_?CONDA|UV|VIRTUAL|LC)_\w*"
)
_RANK_ARGUMENT = re.compile(r"--local[-_]rank=\d+")
_SETTINGS_OPTION = re.compile(r"-c$|-.*(conf|cfg|param|setting)", re.IGNORECASE)
_SETTINGS_FILE = re.compile(r".*(\.(ya?ml|toml|ini|gin)$|(conf|cfg|param|setting)[^/]*$)", re.IGNORECASE)
_MOST_SETTINGS_BYTES = 1 << 20
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")


class Identity(NamedTuple):
    script: str
    arguments: str  # with the variables that the job's command has set for it
    call_site: str = ""
    loops: str = ""  # the values of those around the call
    settings: str = ""  # what the files of settings among its arguments hold


# Set in a process that a trainer has spawned, to the identity of the call in its parent.
of_parent: Identity | None = None


def identify_process() -> Identity:
    command = hooks.command or sys.argv
    arguments = [argument for argument in command[1:] if not _RANK_ARGUMENT.fullmatch(argument)]
    return Identity(Path(command[0]).name, _digest([*arguments, *_own_variables()]))


def identify_run(*, alone: bool) -> Identity:
    """Call it from the thread that trains. A launcher's processes that each train alone are separate runs."""
    if of_parent:
        return of_parent
    call_site, loops = _digest(list(map(_place, _users_frames()))), identify_loops()
    if alone and (rank := os.environ.get("RANK", "0")) != "0":
        loops += f" of rank {rank}"
    return identify_process()._replace(call_site=call_site, loops=loops, settings=_digest(list(_settings())))


def identify_loops(*, from_a_head: bool = False) -> str:
    """Stands for the present values of the script's `for` loops around this call.

    from_a_head: the call is what a loop iterates over, so a loop that begins on its line is not around it.
    """
    return _digest([str(values) for frame in _users_frames() if (values := _loop_values(frame, from_a_head))])


def is_whole_command() -> bool:
    """Whether this process is its replica's command, so that no shell or launcher can run another."""
    return len(list(_environments())) < 2


def is_users_file(name: str) -> bool:
    path = Path(name)
    libraries = {Path(sysconfig.get_path("stdlib")), Path(__file__).parent.parent}
    installed = libraries.intersection(path.parents) or set(_LIBRARY_FOLDERS).intersection(path.parts)
    return not installed and not name.startswith("<frozen")


def _digest(texts: Sequence[str]) -> str:
    text = "\0".join(texts)
    # These folders may lie elsewhere on the next host, and do in a job that resumes from this one.
    for name in ("MUSTER_CHECKPOINT_DIR", "MUSTER_OUTPUT_DIR", "PWD"):
        if len(folder := os.environ.get(name, "")) > 1:
            text = text.replace(folder, f"${name}")
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:16]


def _settings() -> Iterator[str]:
    """Other files are left out, since a run's own results and logs change between attempts."""
    words = [word for argument in (hooks.command or sys.argv)[1:] for word in argument.split("=", 1)]
    for before, word in zip(["", *words], words):
        if _SETTINGS_OPTION.match(before) or _SETTINGS_FILE.match(word):
            with suppress(OSError):
                if (path := Path(word)).is_file() and path.stat().st_size <= _MOST_SETTINGS_BYTES:
                    yield os.fsdecode(path.read_bytes())


def _own_variables() -> list[str]:
    """Those that this process began with and its replica did not, as in `SEED=2 python train.py`."""
    lineage = list(_environments())
    own = lineage[0] - lineage[-1] if lineage else set()
    return sorted(entry for entry in own if not _PLACE_VARIABLES.fullmatch(entry.partition("=")[0]))


def _environments() -> Iterator[set[str]]:
    """What this process began with, and then each of its ancestors within the attempt."""
    mark, pid = f"MUSTER_ATTEMPT_TOKEN={os.environ.get('MUSTER_ATTEMPT_TOKEN')}", os.getpid()
    with suppress(OSError):
        while mark in (entries := set(os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0"))):
            yield entries
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _users_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        if is_users_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _place(frame: FrameType) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _loop_values(frame: FrameType, from_a_head: bool) -> list[Any]:
    """Counting calls is not enough: a script that skips the seeds it has finished would be miscounted."""
    names = _loop_names(frame.f_code.co_filename, frame.f_lineno, from_a_head)
    return [_plain(frame.f_locals.get(name)) for name in names]


@lru_cache(maxsize=256)
def _loop_names(file: str, line: int, from_a_head: bool) -> list[str]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    around: list[Any] = [
        node
        for node in ast.walk(tree)
        if isinstance(node, (ast.For, ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp))
        and _repeated_from(node) <= line <= (node.end_lineno or 0)
        and not (from_a_head and node.lineno == line)
    ]
    targets = [loop.target for node in around for loop in getattr(node, "generators", [node])]
    return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]


def _repeated_from(loop: Any) -> int:
    """A loop's own head runs before its variable is set."""
    line: int = loop.body[0].lineno if isinstance(loop, ast.For) else loop.lineno
    return line


def _plain(value: Any, depth: int = 3) -> Any:
    """As much of a value as prints the same in every process."""
    if isinstance(value, (str, int, float, os.PathLike)) or getattr(value, "shape", None) == ():
        return str(value)
    if isinstance(value, (list, tuple)) and depth:
        return [_plain(item, depth - 1) for item in value[:32]]
    if isinstance(value, dict) and depth:
        return _plain(list(value.items()), depth)
    return value.__name__ if inspect.isclass(value) or inspect.isfunction(value) else type(value).__name__
