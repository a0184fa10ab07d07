"""Choosing the device to measure, and describing it."""

import ctypes
import platform
import re
from pathlib import Path

import torch

import octomoe as om
from octomoe import _native


def gpu_obstacle(index: int) -> str | None:
    if not _native.built_with_cuda():
        return "this build of octomoe has no CUDA back end"
    if index >= torch.cuda.device_count():
        return f"PyTorch sees {torch.cuda.device_count()} GPUs"
    if torch.cuda.get_device_capability(index)[0] < 8:
        return f"{torch.cuda.get_device_name(index)} is older than Ampere"
    return None


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    words = Path("/proc/meminfo").read_text(encoding="utf-8").split()
    return 1024 * int(words[words.index("MemAvailable:") + 1])


def select_device(name: str) -> torch.device:
    """Makes `name` the current device. `"auto"` is the first GPU if it can be used, or the CPU."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name)
    if match is None:
        raise ValueError(f"device is {name!r}, but must be auto, cpu, cuda or cuda:N.")
    index = int(match[1] or 0)
    if name == "cpu" or (name == "auto" and gpu_obstacle(index)):
        return torch.device("cpu")
    if obstacle := gpu_obstacle(index):
        raise ValueError(f"device is {name!r}, but {obstacle}.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def keep_freed_memory() -> None:
    """Has malloc reuse its pages. Faulting in fresh scratch would double some peers' times."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(mmap_max, 0)


def describe(device: torch.device) -> dict[str, str | int]:
    versions = {"octomoe": om.__version__, "torch": str(torch.__version__)}
    if device.type == "cuda":
        return {"device": torch.cuda.get_device_name(device), **versions}
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8"))
    name = model[1] if model else platform.machine()
    return {
        "device": name,
        "isa": _native.cpu_isa(),
        "threads": torch.get_num_threads(),
        **versions,
    }
