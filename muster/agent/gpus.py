"""Finds this host's GPUs through NVML. They go by UUID, because NVML and CUDA number them differently."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import pynvml

from muster.protocol import DeviceInfo, Reading

READING_SECONDS = 15.0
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


def watch_gpus(uuids: Sequence[str], note: Callable[[list[Reading]], None]) -> None:
    """For a thread of its own: on a sick GPU, a call to NVML may never return."""
    pynvml.nvmlInit()
    while True:
        note([read_gpu(uuid) for uuid in uuids])
        time.sleep(READING_SECONDS)


def read_gpu(uuid: str) -> Reading:
    utilisation = memory_used = None
    with suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        with suppress(pynvml.NVMLError):  # not supported under MIG
            utilisation = min(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu, 100)
        memory_used = pynvml.nvmlDeviceGetMemoryInfo(handle).used
    return Reading(uuid=uuid, utilisation=utilisation, memory_used=memory_used)
