"""The host's memory: the bound in force, the room under it, and arrays that go to disk when they must.

The bound is on private memory. A mapped file is not counted, because the system can drop its pages.
"""

import ctypes
import errno
import math
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gtrain import limits
from gtrain.cache import cache_home
from gtrain.errors import InputError

WORK = 96 << 20  # that arrays leave free, for the pieces being worked on and for compiling kernels
_ALWAYS_FITS = 1 << 20
_SHARE_OF_ROOM = 0.5  # that one array may take, so that there is room left to work on it
_MARGIN = 1.02  # on an amount that is quoted, since no two starts of a process take quite the same
_MACHINE = "this machine"
OTHER_SCRATCH = "Free some space, or set GTRAIN_SCRATCH to a folder on another disk."

_bounds: list[int] = []  # not a context variable: memory is the process's, whichever thread takes it
_reserves: list[int] = []


@contextmanager
def in_force(amounts: list[int], amount: int | None) -> Iterator[None]:
    """Keep `amount` among `amounts` for a while. None stands for no limit."""
    amounts.append(own := sys.maxsize if amount is None else int(amount))
    try:
        yield
    finally:
        amounts.remove(own)


def bounded(limit: int | None) -> AbstractContextManager[None]:
    """Put the `memory` setting in force. Of several bounds, the lowest holds."""
    return in_force(_bounds, limit)


def reserved(size: int) -> AbstractContextManager[None]:
    """Keep arrays from filling room that work still to come must have."""
    return in_force(_reserves, size)


def bound() -> int | None:
    lowest = min(_bounds, default=sys.maxsize)
    return None if lowest == sys.maxsize else lowest


def used() -> int:
    """Return the process's private memory."""
    if (private := limits.status("RssAnon", "RssShmem")) is not None:
        return private
    import psutil

    return psutil.Process().memory_info().rss


def capacity(sharers: int = 1) -> int:
    """Return the most that `used` can grow to without a bound, where so many processes share the host."""
    return _tightest(sharers).size


def _tightest(sharers: int = 1) -> limits.Limit:
    """Return what sets the capacity, as the private memory that it allows."""
    if (free := limits.status("MemAvailable", file=Path("/proc/meminfo"))) is None:
        import psutil

        free = psutil.virtual_memory().available
    in_use = used()
    found = [limits.Limit(_MACHINE, in_use + free // sharers)]
    found += [limits.Limit(name, size // sharers) for name, size in limits.of_groups()]
    found += [limits.Limit(limits.name_of(f), in_use + limits.room_under(f)) for f in limits.ulimits()]
    return min(found, key=lambda limit: limit.size)


def room() -> int:
    """Return the bytes that may still be taken. Pages that were never written to are not yet counted."""
    return min(bound() or sys.maxsize, capacity()) - used()


def trim() -> None:
    """Return the allocator's idle memory to the system."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)


def fits(size: int) -> bool:
    """Tell whether an array of so many bytes should be held in memory."""
    if size <= _ALWAYS_FITS or size <= _most_held():
        return True
    trim()
    if size <= _most_held():
        return True
    # Only the wish to leave room speaks against it, and that is no reason to refuse a run without a bound.
    return bound() is None and size <= room() - sum(_reserves) - WORK and not can_spill(size)


def _most_held() -> float:
    return min(_SHARE_OF_ROOM * (left := room() - sum(_reserves)), left - WORK)


def need(size: int, what: str, *, spare: int = 0) -> None:
    """Refuse `what` before it starts, if it must hold more than there is room for.

    The bound that is advised has `spare` more, for arrays that would stay in memory under it.
    """
    if size <= room():
        return
    trim()
    if size <= room():
        return
    total, limit = used() + size, bound()
    if limit is not None and total <= capacity():
        enough = math.ceil((total + spare) * _MARGIN / 2**20)
        raise InputError(f"memory={limit >> 20}MiB is too little. {what} needs memory={enough}MiB or more.")
    if (name := _tightest().name) != _MACHINE:
        raise InputError(
            f"{what} needs {mib(total)} of memory, and {name} leaves {mib(capacity())} for it. "
            f"Raise that limit by {mib(total - capacity() + WORK)} or more."
        )
    raise InputError(
        f"{what} needs {mib(total)} of memory, and this machine has {mib(capacity())} for it. "
        "Close other programs, or use a larger machine."
    )


def check_mapping(size: int, what: str) -> None:
    """Refuse a file that cannot be mapped. `ulimit -v` counts mapped files too, unlike other limits."""
    if size > max(_ALWAYS_FITS, left := limits.room_under("-v")):
        raise InputError(
            f"{what} needs {mib(size)} of address space, and {limits.name_of('-v')} leaves "
            f"{mib(max(0, left))}. Raise that limit, or lift it and set memory= instead."
        )


def zeros(shape: int | tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Return zeros in memory if they fit, else on disk."""
    shape = shape if isinstance(shape, tuple) else (shape,)
    if not fits(_size(shape, dtype)):
        return on_disk(shape, dtype)
    array = np.zeros(shape, dtype)
    if not array.dtype.hasobject:  # which numpy has written already
        array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] = 0  # or `room` would not count it yet
    return array


def on_disk(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Return zeros in a mapped file without a name, which goes with the array, or with a killed process."""
    if not (size := _size(shape, dtype)):
        return np.zeros(shape, dtype)
    check_mapping(size, "An array")
    check_scratch(size, "An array that does not fit in memory")
    with tempfile.TemporaryFile(dir=(folder := scratch_folder())) as file:
        file.truncate(size)
        try:
            if hasattr(os, "posix_fallocate"):  # a full disk would otherwise kill the process, by SIGBUS
                os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise InputError(f"{folder} has no room for {mib(size)}. {OTHER_SCRATCH}") from None
        return np.frombuffer(mmap.mmap(file.fileno(), size), dtype).reshape(shape)


def scratch_folder() -> Path:
    """The temporary folder comes last: it is often held in memory."""
    given = os.environ.get("GTRAIN_SCRATCH")
    try:
        (folder := Path(given).expanduser() if given else cache_home()).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:  # the latter without a home folder
        if given:
            raise InputError(f"GTRAIN_SCRATCH={given} cannot be written ({error}). Name another.") from None
        return Path(tempfile.gettempdir())
    return folder


def can_spill(size: int) -> bool:
    return not is_held_in_memory(folder := scratch_folder()) and size <= shutil.disk_usage(folder).free


def check_scratch(size: int, what: str) -> None:
    """Refuse `what` before it starts, if it would put more on disk than there is room for."""
    folder = scratch_folder()
    if is_held_in_memory(folder):
        raise InputError(
            f"{what} needs {mib(size)} on disk, but {folder} is held in memory. "
            "Set GTRAIN_SCRATCH to a folder on a disk."
        )
    check_disk(folder, size, what, OTHER_SCRATCH)


def check_disk(folder: Path, size: int, what: str, way_out: str) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise InputError(f"{what} needs {mib(size)} in {folder}, which has {mib(free)} free. {way_out}")


def mib(size: float) -> str:
    return f"{math.ceil(size / 2**20):,}MiB"


def _size(shape: tuple[int, ...], dtype: Any) -> int:
    return math.prod(map(int, shape)) * np.dtype(dtype).itemsize


def is_held_in_memory(folder: Path) -> bool:
    try:
        mounts = [line.split()[1:3] for line in Path("/proc/self/mounts").read_text().splitlines()]
    except OSError:
        return False
    above = {len(place): kind for place, kind in mounts if folder.resolve().is_relative_to(place)}
    return bool(above) and above[max(above)] in ("tmpfs", "ramfs")
