"""Finds this host's GPUs through NVML. They go by UUID, because NVML and CUDA number them differently."""

import logging
import os

import pynvml

from muster.protocol import DeviceInfo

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
