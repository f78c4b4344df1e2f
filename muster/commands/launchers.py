"""The programs that start a trainer's processes, and which of their flags a gang cannot honour."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from muster.commands.shell import Call, is_python, name_of, runs_its_arguments
from muster.units import counted

_PROGRAMS = {
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate-launch": "accelerate",
    "accelerate.commands.launch": "accelerate",
    "deepspeed": "deepspeed",
    "mpirun": "mpirun",
    **dict.fromkeys(["mpiexec", "mpirun.openmpi", "mpiexec.openmpi"], "mpirun"),
}
# The launchers' flags that take no value. Every other is taken to have one.
_SWITCHES = {
    *("standalone", "m", "module", "no-python", "run-path", "use-env", "virtual-local-rank"),
    *("multi-gpu", "cpu", "q", "quiet", "debug", "same-network", "use-deepspeed", "use-fsdp"),
    *("no-ssh", "no-local-rank", "no-ssh-check", "force-multi", "allow-run-as-root", "oversubscribe"),
}
_LOOPBACK = re.compile(r"(localhost|127\.[0-9.]+|0\.0\.0\.0|\[?::1\]?)(:.*)?")
_USE_TORCHRUN = "start the script with torchrun, which needs no flags"


@dataclass(frozen=True)
class Shape:
    """The gang that a launcher runs in."""

    fewest: int  # replicas
    most: int
    gpus: int  # for each replica; a fraction counts as one
    alone_in_role: bool  # no other replica runs this command
    in_container: bool = False  # where no other job's GPUs can be seen
    has_rendezvous: bool = False

    @property
    def replicas(self) -> str:
        return (
            counted(self.most, "replica")
            if self.fewest == self.most
            else f"{self.fewest} to {self.most} replicas"
        )


@dataclass(frozen=True)
class Launcher:
    name: str
    flags: Mapping[str, str]  # by their names with hyphens; a switch has ""
    rest: Call  # the script and its arguments

    def number(self, *names: str) -> int | None:
        values = (self.flags.get(name, "") for name in names)
        return next((int(value) for value in values if re.fullmatch(r"[0-9]{1,9}", value)), None)

    def literal(self, name: str) -> str | None:
        """The flag's value, unless a variable gives it."""
        value = self.flags.get(name)
        return None if value is None or "$" in value else value

    @property
    def hides_flags(self) -> bool:
        """As in `torchrun $DISTRIBUTED_ARGS train.py`."""
        return bool(self.rest) and self.rest[0].startswith("$")

    @property
    def processes(self) -> int | None:
        """How many it starts in each replica, if it says."""
        return self.number("nproc-per-node", "nproc") if self.name == "torchrun" else None


def launcher_in(call: Call) -> Launcher | None:
    """It may come after a wrapper such as `uv run`, but not among a script's arguments."""
    if not runs_its_arguments(call):
        return None
    for place, word in enumerate(call):
        before, after = call[place - 1] if place else "", call[place + 1 :]
        if name_of(word) == "accelerate" and list(after[:1]) == ["launch"]:
            return _read("accelerate", after[1:])
        is_value = before in (
            "-n",
            "--name",
            "--with",
            "--extra",
            "--group",
        )  # as in `conda run -n deepspeed`
        if (name := _PROGRAMS.get(name_of(word))) and not is_value:
            return _read(name, after)
        if word.endswith((".py", ".sh")) or (before == "-m" and any(map(is_python, call[:place]))):
            break
        if word.startswith("-") and not any(map(_is_wrapper, call[:place])):
            break
    return None


def contradiction(launchers: Iterable[Launcher], shape: Shape) -> str | None:
    """Why none of a command's launchers fits the gang. A script may choose among several by its size."""
    problems = [next(_CHECKS[each.name](each, shape), None) for each in launchers]
    return problems[0] if problems and all(problems) else None


def _is_wrapper(word: str) -> bool:
    wrappers = ("run", "exec", "env", "time", "timeout", "nice", "stdbuf", "taskset", "numactl", "profile")
    return is_python(word) or name_of(word) in wrappers


def _read(name: str, arguments: Call) -> Launcher:
    flags, rest = {}, list(arguments)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        flag, has_value, value = word.lstrip("-").partition("=")
        flag = flag.replace("_", "-")
        takes_next = not has_value and flag not in _SWITCHES and rest and not rest[0].startswith("-")
        flags[flag] = rest.pop(0) if takes_next and not rest[0].endswith(".py") else value
    return Launcher(name, flags, rest)


def _torchrun(launcher: Launcher, shape: Shape) -> Iterator[str]:
    drop = "drop it, and Muster gives torchrun the right value"
    backend = launcher.flags.get("rdzv-backend", "c10d" if shape.has_rendezvous else "static")
    if "standalone" in launcher.flags and shape.most > 1:
        yield f"with torchrun's --standalone, each of the job's {shape.replicas} would train alone; drop it"
    if nodes := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", launcher.literal("nnodes") or ""):
        fewest, most = int(nodes[1]), int(nodes[2] or nodes[1])
        if not fewest <= shape.fewest <= shape.most <= most:
            yield f"torchrun has --nnodes {nodes[0]}, but the job has {shape.replicas}; {drop}"
        if shape.fewest < most and backend == "static" and "standalone" not in launcher.flags:
            yield f"with --nnodes {nodes[0]}, torchrun would always wait for {most} replicas; {drop}"
    if shape.gpus and (launcher.processes or 0) > shape.gpus:
        have = counted(shape.gpus, "GPU")
        yield f"torchrun has --nproc-per-node {launcher.processes}, but a replica has {have}; {drop}"
    if backend == "static":
        yield from _placement(launcher, shape, rank="node-rank", address="master-addr", remedy=drop)
    if shape.most > 1:
        endpoint = launcher.flags.get("rdzv-endpoint")
        drop_all = "drop the --rdzv flags, and Muster tells torchrun where to meet"
        if endpoint and (_LOOPBACK.fullmatch(endpoint) or (backend == "static" and "$" not in endpoint)):
            yield f"torchrun has --rdzv-endpoint {endpoint}, but the replicas may be on any hosts; {drop_all}"
        if backend == "c10d" and endpoint is None and not (shape.has_rendezvous or launcher.hides_flags):
            yield f"with --rdzv-backend c10d and no endpoint, torchrun looks only on its own host; {drop_all}"


def _accelerate(launcher: Launcher, shape: Shape) -> Iterator[str]:
    machines, processes = launcher.number("num-machines"), launcher.number("num-processes")
    if machines is not None and not machines == shape.fewest == shape.most:
        yield f"accelerate has --num_machines {machines}, but the job has {shape.replicas}; {_USE_TORCHRUN}"
    yield from _placement(
        launcher, shape, rank="machine-rank", address="main-process-ip", remedy=_USE_TORCHRUN
    )
    if processes and shape.gpus and "cpu" not in launcher.flags and processes > shape.gpus * shape.fewest:
        have = counted(shape.gpus * shape.fewest, "GPU")
        yield f"accelerate has --num_processes {processes}, but the job has {have}; {_USE_TORCHRUN}"
    # With one process and no configuration, it hands Muster's variables on to the script.
    starts_its_own = shape.gpus > 1 or launcher.flags.keys() & {"num-processes", "multi-gpu", "config-file"}
    if (
        shape.most > 1
        and starts_its_own
        and "machine-rank" not in launcher.flags
        and not launcher.hides_flags
    ):
        yield f"accelerate is not told its --machine_rank among the job's {shape.replicas}; {_USE_TORCHRUN}"


def _deepspeed(launcher: Launcher, shape: Shape) -> Iterator[str]:
    if (nodes := launcher.number("num-nodes")) is not None and not nodes == shape.fewest == shape.most:
        yield f"deepspeed has --num_nodes {nodes}, but the job has {shape.replicas}; {_USE_TORCHRUN}"
    if shape.gpus and (gpus := launcher.number("num-gpus") or 0) > shape.gpus:
        have = counted(shape.gpus, "GPU")
        yield f"deepspeed has --num_gpus {gpus}, but a replica has {have}; {_USE_TORCHRUN}"
    # Each of these has it drop CUDA_VISIBLE_DEVICES, and count the host's GPUs from 0.
    for flag in ("num_gpus", "num_accelerators", "num_nodes", "include", "exclude"):
        if flag.replace("_", "-") in launcher.flags and not shape.in_container:
            yield f"with --{flag}, deepspeed may take GPUs that are not the job's; {_USE_TORCHRUN}"
    if shape.most > 1 and "no-ssh" not in launcher.flags and not launcher.hides_flags:
        yield f"under deepspeed, each of the job's {shape.replicas} would train alone; {_USE_TORCHRUN}"
    yield from _placement(launcher, shape, rank="node-rank", address="master-addr", remedy=_USE_TORCHRUN)


def _mpirun(launcher: Launcher, shape: Shape) -> Iterator[str]:
    if (ranks := launcher.number("np", "n")) is not None and ranks < shape.most:
        yield f"mpirun starts {counted(ranks, 'rank')}, but the job has {shape.replicas}; drop its -np"


def _placement(launcher: Launcher, shape: Shape, *, rank: str, address: str, remedy: str) -> Iterator[str]:
    """A fixed rank or address, where Muster chooses them."""
    rank_flag, address_flag = (
        flag if launcher.name == "torchrun" else flag.replace("-", "_") for flag in (rank, address)
    )
    if (number := launcher.number(rank)) is not None and (not shape.alone_in_role or number >= shape.most):
        yield f"{launcher.name} has --{rank_flag} {number}, but the job has {shape.replicas}; {remedy}"
    if shape.most > 1 and (host := launcher.literal(address)):
        yield f"{launcher.name} has --{address_flag} {host}, but rank 0 may be on any host; {remedy}"


_CHECKS: dict[str, Callable[[Launcher, Shape], Iterator[str]]] = {
    "torchrun": _torchrun,
    "accelerate": _accelerate,
    "deepspeed": _deepspeed,
    "mpirun": _mpirun,
}
