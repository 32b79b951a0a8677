"""A device's memory: the room under the `memory` setting, and host tables that have a copy there."""

import sys
import weakref
from contextlib import AbstractContextManager, suppress

import torch
from torch import Tensor

from gtrain.arrays import Array
from gtrain.memory import transfer
from gtrain.memory.limit import in_force

_SHARE_OF_ROOM = 0.5  # that one table may take, so that there is room left to work on it

# By the host array's id. The prefetch thread reads it too.
_copies: dict[tuple[int, torch.device], Tensor] = {}
_bounds: list[int] = []
_set_aside: list[int] = []


def bounded(limit: int | None) -> AbstractContextManager[None]:
    """Put the `memory` setting in force on the device. Of several bounds, the lowest holds."""
    if limit is not None and not _bounds and sum(copy.nbytes for copy in _copies.values()) > limit / 2:
        _copies.clear()  # they were made with more room
    return in_force(_bounds, limit)


def bound() -> int:
    return min(_bounds, default=sys.maxsize)


def capacity(device: torch.device) -> int:
    """Return a GPU's free bytes, and those that this process holds there."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def room(device: torch.device) -> int:
    """Return the bytes that tensors may still take on a GPU."""
    return min(capacity(device), bound()) - torch.cuda.memory_allocated(device) - sum(_set_aside)


def set_aside(size: int, owner: object) -> None:
    """Count so many bytes of the device as taken while `owner` lives, though no tensor holds them."""
    _set_aside.append(size)
    weakref.finalize(owner, _set_aside.remove, size).atexit = False


def fits(size: int, device: torch.device, reserved: int = 0) -> bool:
    """Tell whether a table of so many bytes should lie on the device. On a CPU, `limit.fits` decides."""
    return transfer.is_remote(device) and size <= _SHARE_OF_ROOM * (room(device) - reserved)


def copy_of(host: Array | Tensor, device: torch.device, reserved: int = 0) -> Tensor | None:
    """Return the array on the device, or None if it has no room there beside `reserved` bytes.

    All callers share one copy, which lasts as long as the array. The CPU needs none.
    """
    if not transfer.is_remote(device):
        return transfer.as_tensor(host)
    if (copy := existing_copy(host, device)) is None and fits(host.nbytes, device, reserved):
        with suppress(torch.OutOfMemoryError):  # another process was quicker
            copy = forced_copy(host, device)
    return copy


def all_fit(arrays: list[Array], device: torch.device, reserved: int = 0) -> bool:
    """Tell whether those of the arrays that have no copy yet have room on the device together."""
    lacking = {id(array): array.nbytes for array in arrays if existing_copy(array, device) is None}
    return not lacking or not transfer.is_remote(device) or fits(sum(lacking.values()), device, reserved)


def existing_copy(host: Array | Tensor, device: torch.device) -> Tensor | None:
    return _copies.get((id(host), transfer.indexed(device)))


def forced_copy(host: Array | Tensor, device: torch.device) -> Tensor:
    """`copy_of` for a small array that the work cannot do without."""
    if not transfer.is_remote(device):
        return transfer.as_tensor(host)
    if (key := (id(host), transfer.indexed(device))) not in _copies:
        _copies[key] = transfer.as_tensor(host).to(device, copy=True)  # waited for, so any stream may read it
        weakref.finalize(host, _copies.pop, key, None).atexit = False
    return _copies[key]
