import os
from pathlib import Path


class JobFaultError(Exception):
    """The job cannot start, and trying again would not help."""

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


def check_program(program: str, path: str, directory: Path) -> None:
    shown = repr(program[:200])
    if os.sep not in program:
        if not any(_can_run(directory / part / program) for part in path.split(os.pathsep)):
            hint = " (in a list, each argument is an item of its own)" if " " in program else ""
            raise JobFaultError(f"command not found: {shown}{hint}", 127)
    elif not _can_run(directory / program):
        if os.path.isfile(directory / program):  # noqa: PTH113 (Path's raises on a closed folder)
            raise JobFaultError(f"{shown} is not executable; chmod +x it, or name its interpreter", 126)
        real = os.path.realpath(directory / program)
        leads_away = not (
            program.startswith(os.sep) or Path(real).is_relative_to(os.path.realpath(directory))
        )
        hint = f", which leads to {real[:500]}" if leads_away else ""
        raise JobFaultError(f"command not found: {shown}{hint}", 127)


def _can_run(path: Path) -> bool:
    """With this thread's rights. `shutil.which` would ask with root's."""
    return os.access(path, os.X_OK, effective_ids=True) and path.is_file()
