"""What Muster puts into every container, under Kubernetes or an engine: the keeper and muster_runtime."""

import io
import shlex
import zipfile
from functools import cache
from pathlib import Path

import muster_runtime
from muster.protocol import Preparation

KIT, REPORTS, CODE = "/muster/kit", "/muster/reports", "/muster/code"
KEEPER = ["/bin/sh", f"{KIT}/keeper.sh"]
RUNTIME = f"{KIT}/runtime.zip"
# Output shows as it is written, and a crash or a hang leaves a stack.
DEFAULTS = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
# Shell commands that the keeper runs first.
PRELUDE = "MUSTER_PRELUDE"


@cache
def kit_files() -> dict[str, bytes]:
    """The same bytes for as long as Muster's version is the same."""
    package, runtime = Path(muster_runtime.__file__).parent, io.BytesIO()
    with zipfile.ZipFile(runtime, "w") as archive:
        for path in sorted(package.rglob("*.py")):
            archive.writestr(zipfile.ZipInfo(str(path.relative_to(package.parent))), path.read_bytes())
        archive.writestr(
            zipfile.ZipInfo("sitecustomize.py"), (package / "hooks/sitecustomize.py").read_bytes()
        )
    scripts = {path.name: path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.sh"))}
    return scripts | {"runtime.zip": runtime.getvalue()}


def prelude(preparation: Preparation) -> str:
    """Shell commands for what a host does before the barrier. A container can do it only once it runs."""
    commands = [
        f"[ -e {path} ] || {{ echo muster: {path} does not exist here; exit 1; }}"
        for path in map(shlex.quote, preparation.required_paths)
    ]
    if setup := preparation.environment and preparation.environment.setup:
        # A function, so that the script cannot change the command's arguments.
        commands += [f"muster_setup() {{ eval {shlex.quote(setup)}; }}", "set -e", "muster_setup"]
    return "\n".join(commands)
