"""The host's memory: the bound in force, and the room under it.

The bound is on private memory. A mapped file is not counted, because the system can drop its pages.
"""

import ctypes
import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from gtrain.errors import InputError
from gtrain.memory import system
from gtrain.memory.scratch import can_spill, mib

WORK = 96 << 20  # that arrays leave free, for the pieces being worked on and for compiling kernels
_ALWAYS_FITS = 1 << 20
_SHARE_OF_ROOM = 0.5  # that one array may take, so that there is room left to work on it
_MARGIN = 1.02  # on an amount that is quoted, since no two starts of a process take quite the same
_MACHINE = "this machine"

_bounds: list[int] = []  # not a context variable: memory is the process's, whichever thread takes it
_reserves: list[int] = []


@contextmanager
def in_force(amounts: list[int], amount: int | None) -> Iterator[None]:
    """Add `amount` to `amounts` for the length of the block. None stands for no limit."""
    amounts.append(own := sys.maxsize if amount is None else int(amount))
    try:
        yield
    finally:
        amounts.remove(own)


def bounded(limit: int | None) -> AbstractContextManager[None]:
    """Put the `memory` setting in force. Of several bounds, the lowest holds."""
    return in_force(_bounds, limit)


def reserved(size: int) -> AbstractContextManager[None]:
    """Keep `size` bytes free for later work: arrays spill to disk rather than use them."""
    return in_force(_reserves, size)


def bound() -> int | None:
    lowest = min(_bounds, default=sys.maxsize)
    return None if lowest == sys.maxsize else lowest


def used() -> int:
    """Return the process's private memory."""
    if (private := system.status("RssAnon", "RssShmem")) is not None:
        return private
    import psutil

    return psutil.Process().memory_info().rss


def capacity(sharers: int = 1) -> int:
    """Return the most that `used` can grow to without a bound, where so many processes share the host."""
    return _tightest(sharers).size


def _tightest(sharers: int = 1) -> system.Limit:
    """Return what sets the capacity, as the private memory that it allows."""
    if (free := system.status("MemAvailable", file=Path("/proc/meminfo"))) is None:
        import psutil

        free = psutil.virtual_memory().available
    in_use = used()
    found = [system.Limit(_MACHINE, in_use + free // sharers)]
    found += [system.Limit(name, size // sharers) for name, size in system.of_groups()]
    found += [system.Limit(system.name_of(f), in_use + system.room_under(f)) for f in system.ulimits()]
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
    # Without a bound, an array that cannot spill may take more than its share of the room.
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
    if size > max(_ALWAYS_FITS, left := system.room_under("-v")):
        raise InputError(
            f"{what} needs {mib(size)} of address space, and {system.name_of('-v')} leaves "
            f"{mib(max(0, left))}. Raise that limit, or lift it and set memory= instead."
        )
