"""Private namespaces with no route out. When they close, every process, mount and link in them goes too."""

import ctypes
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

ADDRESS = "10.99.0.1"
_CLONE_NEWNET = 0x40000000
# The first process reaps orphans until its input closes, which it does even if we are killed.
_FIRST_PROCESS = f"""
set -e
mount -t tmpfs tmpfs /run
: >/run/resolv.conf && mount --bind /run/resolv.conf /etc/resolv.conf
ip link set lo up
ip link add bridge0 type bridge && ip address add {ADDRESS}/24 dev bridge0 && ip link set bridge0 up
echo ready
read -r
"""


class Sandbox:
    def __init__(self, folder: Path, path: str, pid: int) -> None:
        self._folder, self._path = folder, path
        spaces = {"net": "net", "mount": "mnt", "pid": "pid_for_children"}
        self._enter = ["nsenter", *(f"--{flag}=/proc/{pid}/ns/{name}" for flag, name in spaces.items())]
        self.processes: list[subprocess.Popen[bytes]] = []

    def start(self, name: str, *command: object) -> "subprocess.Popen[bytes]":
        with (self._folder / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(
                [*self._enter, "env", f"--chdir={self._folder}", *map(str, command)],
                env={"PATH": self._path},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.processes.append(process)
        return process


@contextmanager
def sandbox(folder: Path, path: str) -> Iterator[Sandbox]:
    """Meanwhile this thread, and the threads and processes that it starts, are on the sandbox's network."""
    unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with subprocess.Popen(
        [*unshare, "bash", "-c", _FIRST_PROCESS],
        env={"PATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as first:
        assert first.stdin and first.stdout and first.stdout.readline(), "the namespaces could not be made"
        inside = Sandbox(folder, path, first.pid)
        with Path("/proc/thread-self/ns/net").open() as ours, Path(f"/proc/{first.pid}/ns/net").open() as its:
            _join_network(its.fileno())
            try:
                yield inside
            finally:
                _join_network(ours.fileno())
                first.stdin.close()
                for process in inside.processes:
                    process.wait()


def why_no_sandbox() -> str | None:
    if os.geteuid() or subprocess.call(["unshare", "--net", "--mount", "true"], stderr=subprocess.DEVNULL):
        return "root, with the right to make namespaces"
    return None if Path("/sys/fs/cgroup/memory").is_dir() else "cgroup v1"


def poll(condition: Callable[[], object], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.2)


def own_cgroups() -> Iterator[Path]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        yield Path("/sys/fs/cgroup", controllers.removeprefix("name=") or "unified", path.lstrip("/"))


def remove_cgroups(cgroups: list[Path]) -> None:
    for top in cgroups:
        for group, _, _ in os.walk(top, topdown=False):
            Path(group).rmdir()


def _join_network(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
