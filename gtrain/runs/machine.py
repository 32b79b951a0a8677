"""What a run ran on, and the memory that it took."""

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

from gtrain.memory import limit, system

_PACKAGES = ("gtrain", "torch", "numpy", "scipy", "numba", "pymetis")


def environment(device: str, ranks: int = 1) -> dict[str, Any]:
    """Return the versions and the hardware that scores and times depend on."""
    hardware: dict[str, Any] = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu_name(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "threads": torch.get_num_threads(),
        **({"ranks": ranks} if ranks > 1 else {}),
    }
    if memory := system.status("MemTotal", file=Path("/proc/meminfo")):
        hardware["memory_gib"] = round(memory / 2**30, 1)
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    if device.startswith("cuda"):
        hardware["gpu"], versions["cuda"] = torch.cuda.get_device_name(device), str(torch.version.cuda)
    return {"versions": versions, "hardware": hardware}


def peak_memory_mib() -> float | None:
    """Return the process's largest resident memory since it began, or since `reset_peak_memory`."""
    if peak := system.status("VmHWM"):  # getrusage would count the parent's peak too
        return round(peak / 2**20, 1)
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
    limit.trim()
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()
