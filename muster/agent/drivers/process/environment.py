"""What a replica inherits from its host. It is a short list, so that no secret of the agent's is on it."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import muster_runtime
from muster.files import open_to_all
from muster.protocol import Launch

INHERITED = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "TZ", "LANG", "LC_*"),
    *("LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "NCCL_*", "GLOO_*", "OPENBLAS_*"),
)
# Output shows as it is written, and a crash or a hang leaves a stack.
DEFAULTS = {"PATH": os.defpath, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
_SHELLS_OWN = ("_", "SHLVL", "OLDPWD")


def inherited_variables(also: Sequence[str]) -> dict[str, str]:
    patterns = (*INHERITED, *also)
    return {name: value for name, value in os.environ.items() if any(fnmatchcase(name, p) for p in patterns)}


def after_setup(
    launch: Launch, variables: Mapping[str, str], before: Mapping[str, str], after: Mapping[str, str]
) -> dict[str, str]:
    """`variables`, with what a setup has exported, changed or unset."""
    changed = {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}
    changed -= {*launch.assigned, *_SHELLS_OWN}
    kept = {name: value for name, value in variables.items() if name not in changed}
    return kept | {name: after[name] for name in changed & after.keys()}


def with_runtime(environment: Mapping[str, str], runtime: Path) -> dict[str, str]:
    search_path = filter(None, [str(runtime), environment.get("PYTHONPATH")])
    return {**environment, "PYTHONPATH": os.pathsep.join(search_path)}


def install_runtime(state: Path) -> Path:
    """A folder with muster_runtime and its hook. Each version has its own: replicas outlive upgrades."""
    source = Path(muster_runtime.__file__).parent
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(source.rglob("*.py"))))
    target = state / "runtime" / digest.hexdigest()[:16]
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=target.parent))
        shutil.copytree(source, draft / source.name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(source / "hooks" / "sitecustomize.py", draft)
        open_to_all(draft)
        draft.rename(target)
    target.parent.chmod(0o755)
    return target
