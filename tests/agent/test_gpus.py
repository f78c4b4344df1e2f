"""NVML needs a GPU, so these tests stand in for its calls."""

import getpass
import os
from types import SimpleNamespace

import pynvml
import pytest

from muster.agent.gpus import discover_gpus, read_gpu
from muster.agent.host import Host, describe_nodes
from muster.agent.network import Network


def failing(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


def read(owns=lambda pid: False):
    return read_gpu("GPU-1f00", owns)


@pytest.fixture
def nvml(monkeypatch):
    """Four GPUs, of which the third has fallen off the bus."""
    lost = failing(pynvml.NVML_ERROR_GPU_IS_LOST)
    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 4,
        "nvmlDeviceGetHandleByIndex": lambda index: lost() if index == 2 else index,
        "nvmlDeviceGetHandleByUUID": lambda uuid: int(uuid[4]),
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}f00",
        "nvmlDeviceGetName": lambda handle: "NVIDIA H100",
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=80 << 30, used=3 << 30),
        "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=93),
        "nvmlDeviceGetTotalEccErrors": failing(pynvml.NVML_ERROR_NOT_SUPPORTED),
        "nvmlDeviceGetComputeRunningProcesses": lambda handle: [],
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return monkeypatch


@pytest.mark.parametrize(
    ("visible", "expected"), [(None, "013"), ("", ""), ("3, 0", "03"), ("GPU-1f", "1"), ("-1", ""), ("2", "")]
)
def test_working_gpus_are_found_within_the_agents_own_limit(nvml, visible, expected):
    if visible is not None:
        nvml.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.uuid for gpu in discover_gpus()] == [f"GPU-{index}f00" for index in expected]


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED])
def test_a_host_without_a_driver_has_no_gpus(nvml, code):
    nvml.setattr(pynvml, "nvmlInit", failing(code))
    assert discover_gpus() == []


def test_a_reading_gives_what_the_gpu_supports(nvml):
    assert (read().utilisation, read().memory_used) == (93, 3 << 30)
    nvml.setattr(pynvml, "nvmlDeviceGetUtilizationRates", failing(pynvml.NVML_ERROR_NOT_SUPPORTED))
    assert (read().utilisation, read().memory_used) == (None, 3 << 30)


def test_a_gpu_with_a_strangers_process_is_withheld_by_user_and_pid(nvml):
    assert read().withheld == ""
    nvml.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: [SimpleNamespace(pid=os.getpid())])
    assert read().withheld.startswith(f"in use by {getpass.getuser()} (")
    assert read().withheld.endswith(f", PID {os.getpid()})")
    assert read(owns=lambda pid: True).withheld == ""


def test_a_process_that_has_just_exited_withholds_nothing(nvml):
    listings = [[], [SimpleNamespace(pid=2**22)]]
    nvml.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: listings.pop())
    assert read().withheld == ""


@pytest.mark.parametrize(
    ("name", "call", "why"),
    [
        ("nvmlDeviceGetHandleByUUID", failing(pynvml.NVML_ERROR_GPU_IS_LOST), "fallen off the bus"),
        ("nvmlDeviceGetHandleByUUID", failing(pynvml.NVML_ERROR_NOT_FOUND), "no longer finds it"),
        ("nvmlDeviceGetUtilizationRates", failing(pynvml.NVML_ERROR_RESET_REQUIRED), "needs a reset"),
        ("nvmlDeviceGetTotalEccErrors", lambda *_: 2, "2 uncorrected ECC errors"),
    ],
)
def test_a_gpu_with_a_fatal_error_is_withheld(nvml, name, call, why):
    nvml.setattr(pynvml, name, call)
    assert why in read().withheld


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (None, [["GPU-0f00", "GPU-1f00"], ["GPU-3f00"]]),
        (2, [["GPU-0f00", "GPU-1f00"], ["GPU-3f00", "SIM-h-1-1"]]),
    ],
)
def test_real_gpus_are_dealt_out_and_the_rest_are_simulated(nvml, tmp_path, gpus, expected):
    nodes = describe_nodes(Host("h", tmp_path, Network("127.0.0.1", "lo"), nodes=2, gpus=gpus))
    assert [[gpu.uuid for gpu in node.devices] for node in nodes] == expected
    assert all(gpu.simulated == gpu.uuid.startswith("SIM") for node in nodes for gpu in node.devices)
