"""The limits that Linux sets on this process's memory: those of its control groups, and of `ulimit`.

This imports no large library, since it acts before they are loaded.
"""

import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gtrain.errors import InputError

PROCESS = Path("/proc/self")
_GROUP_FILES = {"cgroup2": ("memory.max", "memory.high"), "cgroup": ("memory.limit_in_bytes",)}
# For each of ulimit's flags: its resource, the line of /proc/self/status that it limits, and what the
# libraries take of it before there is any data.
_ULIMITS = {"-v": ("RLIMIT_AS", "VmSize", 1664 << 20), "-d": ("RLIMIT_DATA", "VmData", 704 << 20)}
# Kept free for libraries that load late and for threads' stacks. Where those fail, the process aborts.
_SPARE, _SPARE_A_CORE = 96 << 20, 16 << 20
_M_ARENA_MAX = -8  # of glibc's mallopt


class Limit(NamedTuple):
    """A limit, by its name in messages, and its bytes."""

    name: str
    size: int


def status(*fields: str, file: Path | None = None) -> int | None:
    """Return the sum in bytes of these lines of the process's status, or of a file like it."""
    try:
        text = (file or PROCESS / "status").read_text(errors="replace")
    except OSError:
        return None
    found = re.findall(rf"^(?:{'|'.join(fields)}):\s*(\d+) kB", text, re.MULTILINE)
    return 1024 * sum(map(int, found)) if found else None


def of_groups() -> list[Limit]:
    """Return the limits of this process's control group and of each group above it."""
    limits = []
    with suppress(OSError):
        for file in _group_files(PROCESS, (PROCESS / "cgroup").read_text(errors="replace")):
            with suppress(OSError, ValueError):  # "max" stands for none
                limits.append(Limit(f"the limit in {file}", int(file.read_text())))
    return limits


@cache
def _group_files(process: Path, memberships: str) -> list[Path]:
    groups = {}
    for line in memberships.splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    files = []
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, system = line.partition(" - ")
        if (kind := system.partition(" ")[0]) not in groups:
            continue
        root, place = (Path(_unescaped(part)) for part in mount.split(" ")[3:5])
        # A container may mount only its own group, and then that is all there is to see.
        inside = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
        files += [place / level / name for level in (inside, *inside.parents) for name in _GROUP_FILES[kind]]
    return [file for file in files if os.access(file, os.R_OK)]


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def ulimits() -> dict[str, int]:
    """Return the bytes of those of `ulimit -v` and `ulimit -d` that are set."""
    if sys.platform != "linux":
        return {}
    import resource

    sizes = {flag: resource.getrlimit(getattr(resource, name))[0] for flag, (name, _, _) in _ULIMITS.items()}
    return {flag: size for flag, size in sizes.items() if size != resource.RLIM_INFINITY}


def name_of(flag: str) -> str:
    return f"ulimit {flag} {ulimits()[flag] >> 10}"


def room_under(flag: str) -> int:
    """Return the bytes that may still be allocated or mapped under a ulimit, whether written to or not."""
    if flag not in (sizes := ulimits()):
        return sys.maxsize
    return sizes[flag] - (status(_ULIMITS[flag][1]) or 0) - _SPARE - _for_threads()


def _for_threads() -> int:
    return _SPARE_A_CORE * len(os.sched_getaffinity(0)) if sys.platform == "linux" else 0


def prepare() -> None:
    """Under a ulimit, keep the libraries from reserving memory, and refuse one that they cannot load in."""
    for flag, size in ulimits().items():
        if size < (least := _ULIMITS[flag][2] + _for_threads()):
            raise InputError(
                f"{name_of(flag)} is too little for gtrain's libraries. Raise it to {least >> 10} or more."
            )
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # its own reserves 1 GiB
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each thread reserves 32 MiB, twice
        if flag == "-v":
            import ctypes

            with suppress(AttributeError):  # only glibc has it, and reserves 64 MiB for each thread
                ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
