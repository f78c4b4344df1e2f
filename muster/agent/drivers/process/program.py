import os
import shutil
from pathlib import Path


class JobFaultError(Exception):
    """The job cannot start, and trying again would not help."""

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


def check_program(program: str, path: str, directory: Path) -> None:
    shown = repr(program[:200])
    if os.sep in program:
        if not (directory / program).is_file():
            raise JobFaultError(f"command not found: {shown}", 127)
        if not os.access(directory / program, os.X_OK):
            raise JobFaultError(f"{shown} is not executable; chmod +x it, or name its interpreter", 126)
    elif not shutil.which(
        program, path=os.pathsep.join(str(directory / part) for part in path.split(os.pathsep))
    ):
        hint = " (in a list, each argument is an item of its own)" if " " in program else ""
        raise JobFaultError(f"command not found: {shown}{hint}", 127)
