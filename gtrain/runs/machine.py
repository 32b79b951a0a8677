"""What a run ran on, and the memory that it took."""

import ctypes
import gc
import os
import platform
import re
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

_PACKAGES = ("gtrain", "torch", "numpy", "scipy", "numba", "pymetis")


def environment(device: str, ranks: int = 1) -> dict[str, Any]:
    """Return the versions and the hardware that scores and times depend on."""
    hardware: dict[str, Any] = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "threads": torch.get_num_threads(),
        **({"ranks": ranks} if ranks > 1 else {}),
    }
    if memory := _mib("/proc/meminfo", "MemTotal"):
        hardware["memory_gib"] = round(memory / 1024, 1)
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    if device.startswith("cuda"):
        hardware["gpu"], versions["cuda"] = torch.cuda.get_device_name(device), str(torch.version.cuda)
    return {"versions": versions, "hardware": hardware}


def peak_memory_mib() -> float | None:
    """Return the process's largest resident memory since it began, or since `reset_peak_memory`."""
    if peak := _mib("/proc/self/status", "VmHWM"):  # getrusage would count the parent's peak too
        return peak
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak / (2**20 if sys.platform == "darwin" else 2**10), 1)


def peak_device_memory(device: torch.device) -> dict[str, float]:
    """Return the metric for the most that tensors took on a GPU (a CPU has none), counted like the host's."""
    if device.type != "cuda":
        return {}
    return {"peak_device_memory_mib": round(torch.cuda.max_memory_allocated(device) / 2**20, 1)}


def reset_peak_memory() -> bool:
    """Give back what earlier work freed, and count the peak anew. Tell whether the system can do that."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        for device in range(torch.cuda.device_count()):
            torch.cuda.reset_peak_memory_stats(device)
    if sys.platform != "linux":
        return False
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def _field(file: str, name: str) -> str | None:
    try:
        found = re.search(rf"^{name}\s*:\s*(.+)$", Path(file).read_text(), re.MULTILINE)
    except OSError:
        return None
    return found.group(1) if found else None


def _mib(file: str, name: str) -> float | None:
    kib = _field(file, name)
    return round(int(kib.split()[0]) / 1024, 1) if kib else None
