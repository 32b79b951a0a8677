"""A device's memory: the room under the `memory` setting, and host tables that have a copy there."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

import torch
from torch import Tensor

from gtrain.kernels import transfer
from gtrain.memory import in_force

_SHARE_OF_ROOM = 0.5  # that one table may take, so that there is room left to work on it

_copies: dict[tuple[int, torch.device], Tensor] = {}  # by the table's id; the prefetch thread reads it too
_bounds: list[int] = []


def bounded(limit: int | None) -> AbstractContextManager[None]:
    """Put the `memory` setting in force on the device. Of several bounds, the lowest holds."""
    return in_force(_bounds, limit)


def bound() -> int:
    return min(_bounds, default=sys.maxsize)


def room(device: torch.device) -> int:
    """Return the bytes that tensors may still take on a GPU."""
    capacity = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return min(capacity, bound()) - torch.cuda.memory_allocated(device)


def fits(size: int, device: torch.device, reserved: int = 0) -> bool:
    """Tell whether a table of so many bytes should lie on the device. On a CPU, `memory.fits` decides."""
    return transfer.is_remote(device) and size <= _SHARE_OF_ROOM * (room(device) - reserved)


@contextmanager
def keeping(tables: Iterable[Tensor], device: torch.device, reserved: int = 0) -> Iterator[None]:
    """Keep a copy of each table that fits, so that `Rows.to` sends only an index into it."""
    device, held = transfer.indexed(device), list(tables)  # held, so that no other table takes an id
    with ExitStack() as stack:
        for table in held:
            if (key := (id(table), device)) not in _copies and fits(table.nbytes, device, reserved):
                with suppress(torch.OutOfMemoryError):  # another process was quicker
                    _copies[key] = table.to(device)  # this copy is waited for, so any stream may read it
                    stack.callback(_copies.pop, key)
        yield


def copy_of(table: Tensor, device: torch.device) -> Tensor:
    """Return the table's copy on the device, or else the table."""
    return _copies.get((id(table), transfer.indexed(device)), table)
