"""Finds this host's GPUs through NVML. They go by UUID, because NVML and CUDA number them differently."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import psutil
import pynvml

from muster.protocol import DeviceInfo, Reading
from muster.units import counted, listed

# Whether the process with this id is one of Muster's.
Owns = Callable[[int], bool]

READING_SECONDS = 5.0
# The server hears at once of a GPU that is withheld. Its use can wait.
NOTED_EVERY = 6
_FATAL = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "it has fallen off the bus",
    pynvml.NVML_ERROR_GPU_NOT_FOUND: "it is no longer found",
    pynvml.NVML_ERROR_RESET_REQUIRED: "it needs a reset",
    pynvml.NVML_ERROR_IRQ_ISSUE: "its interrupts are failing",
    pynvml.NVML_ERROR_INSUFFICIENT_POWER: "a power cable is loose",
}
logger = logging.getLogger(__name__)


def discover_gpus() -> list[DeviceInfo]:
    """Those that work, narrowed by the agent's own CUDA_VISIBLE_DEVICES."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            logger.warning("NVML did not start (%s), so this host offers no GPUs.", error)
        return []
    try:
        found = {index: gpu for index in range(pynvml.nvmlDeviceGetCount()) if (gpu := _describe(index))}
    finally:
        pynvml.nvmlShutdown()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(found.values())
    names = [name.strip() for name in visible.split(",")]
    prefixes = tuple(name for name in names if name.startswith("GPU-"))
    return [gpu for index, gpu in found.items() if str(index) in names or gpu.uuid.startswith(prefixes)]


def _describe(index: int) -> DeviceInfo | None:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid, model = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    except pynvml.NVMLError as error:
        logger.warning("GPU %d is left out: %s.", index, error)
        return None
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    except pynvml.NVMLError:
        memory = 0  # a GPU that shares the host's memory reports none
    return DeviceInfo(uuid=uuid, model=model, memory=memory)


def watch_gpus(uuids: Sequence[str], owns: Owns, note: Callable[[list[Reading]], None]) -> None:
    """For a thread of its own: on a sick GPU, a call to NVML may never return."""
    pynvml.nvmlInit()
    withheld = None
    for turn in count():
        readings = [read_gpu(uuid, owns) for uuid in uuids]
        if (now_withheld := [each.withheld for each in readings]) != withheld or turn % NOTED_EVERY == 0:
            note(readings)
        withheld = now_withheld
        time.sleep(READING_SECONDS)


def read_gpu(uuid: str, owns: Owns) -> Reading:
    try:
        handle = _unless_fatal(pynvml.nvmlDeviceGetHandleByUUID, uuid)
        if handle is None:
            return Reading(uuid=uuid, withheld="NVML no longer finds it")
        rates = _unless_fatal(pynvml.nvmlDeviceGetUtilizationRates, handle)
        memory = _unless_fatal(pynvml.nvmlDeviceGetMemoryInfo, handle)
        withheld = _memory_fault(handle) or _strangers(handle, owns)
    except pynvml.NVMLError as error:
        return Reading(uuid=uuid, withheld=f"NVML error {error.value}: {_FATAL[error.value]}")
    return Reading(
        uuid=uuid,
        utilisation=None if rates is None else min(rates.gpu, 100),
        memory_used=None if memory is None else memory.used,
        withheld=withheld,
    )


def _unless_fatal(call: Callable[..., Any], *arguments: object) -> Any:
    """None for what this GPU or driver does not support, as is much under MIG."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _FATAL:
            raise
        return None


def _memory_fault(handle: object) -> str:
    """The volatile count starts again when the GPU is reset or the driver is reloaded."""
    kind = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    errors = _unless_fatal(pynvml.nvmlDeviceGetTotalEccErrors, handle, *kind)
    return f"{counted(errors, 'uncorrected ECC error')} since its last reset" if errors else ""


def _strangers(handle: object, owns: Owns) -> str:
    def pids() -> set[int]:
        return {each.pid for each in _unless_fatal(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()}

    if suspects := {pid for pid in pids() if not owns(pid)}:
        suspects &= pids()  # one of ours that has just exited cannot be told from a stranger
    names = list(filter(None, map(_name_process, sorted(suspects))))
    return f"in use by {listed(names, most=4)}" if names else ""


def _name_process(pid: int) -> str | None:
    try:
        process = psutil.Process(pid)
        name, user = process.name(), process.username()
    except psutil.Error:
        return f"PID {pid}"
    # It only serves other processes, which are listed too.
    if name.startswith("nvidia-cuda-mps"):
        return None
    return f"{user} ({name[:64]}, PID {pid})".encode(errors="replace").decode()
