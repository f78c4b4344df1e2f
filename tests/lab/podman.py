"""Podman, with storage of its own, and with its containers' cgroups below the caller's."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.lab.images import BUSYBOX, write_images
from tests.lab.sandbox import own_cgroups, remove_cgroups, why_no_sandbox

_SETTINGS = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]  # root may lack CAP_SYS_RESOURCE
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "runc"
tmp_dir = "{folder}/tmp"
"""
_STORAGE = """
[storage]
driver = "vfs"
graphroot = "{folder}/graph"
runroot = "{folder}/run"
"""
_CONFINE = """
set -e
for group in "${@:2}"; do
  mkdir "$group"
  if [ -e "$group/cpuset.cpus" ]; then
    for setting in cpus mems; do cat "$group/../cpuset.$setting" >"$group/cpuset.$setting"; done
  fi
  echo $$ >"$group/cgroup.procs"
done
exec unshare --mount --cgroup bash -c 'bash "$0" && echo ready && read -r' "$1"
"""


def missing() -> str | None:
    lacking = next(
        (program for program in ("podman", "runc", str(BUSYBOX)) if not shutil.which(program)), None
    )
    return lacking or why_no_sandbox()


@dataclass(frozen=True)
class Podman:
    prefix: list[str]  # for any command that uses it

    def run(self, *arguments: object) -> str:
        return subprocess.check_output([*self.prefix, "podman", *map(str, arguments)], text=True, timeout=120)


@contextmanager
def podman() -> Iterator[Podman]:
    cgroups = [group / f"muster-podman-{os.getpid()}" for group in own_cgroups()]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # its sockets need a short path
        (folder / "containers.conf").write_text(_SETTINGS.format(folder=folder))
        (folder / "storage.conf").write_text(_STORAGE.format(folder=folder))
        stack.callback(remove_cgroups, cgroups)
        confine = ["bash", "-c", _CONFINE, "-", Path(__file__).with_name("remount.sh"), *cgroups]
        holder = stack.enter_context(
            subprocess.Popen(list(map(str, confine)), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert holder.stdout and holder.stdout.readline(), "the namespaces could not be made"
        settings = [
            f"CONTAINERS_CONF={folder}/containers.conf",
            f"CONTAINERS_STORAGE_CONF={folder}/storage.conf",
        ]
        engine = Podman(["nsenter", f"--target={holder.pid}", "--mount", "--cgroup", "env", *settings])
        stack.callback(engine.run, "rm", "--all", "--force", "--time=0")
        write_images(folder / "images.tar")
        engine.run("load", "--quiet", f"--input={folder}/images.tar")
        yield engine
