"""Tables of floats with a row a node: on a device, in memory, or on disk when they must be.

They are worked on in pieces, and a result lies on the device of what it was made from.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from gtrain.arrays import Array
from gtrain.memory import buffers, limit, resident, spill
from gtrain.memory.chunks import pieces
from gtrain.memory.transfer import send

LINE = 16  # floats; rows that start on a cache line are read faster
HOST = torch.device("cpu")
# How many of the usual pieces are worked on as one, to keep many threads or a GPU busy.
_THREADS_OF_A_PIECE, _MOST_ON_THE_HOST, _MOST_ON_A_DEVICE = 4, 4, 32
_BOUND_OF_A_PIECE = 128 << 20  # bytes of `memory` on a device

_recycles = ContextVar("recycles_tables", default=False)


@contextmanager
def recycling() -> Iterator[None]:
    """Make new tables in the memory of freed ones, for work that makes many of about one size."""
    token = _recycles.set(True)
    try:
        with buffers.reusing():
            yield
    finally:
        _recycles.reset(token)


def has_room(size: int, sharers: int = 1) -> bool:
    """Tell whether so many bytes should be held in memory, when `sharers` processes ask at the same time."""
    if not limit.fits(size):
        buffers.release()
    return limit.fits(size) and (sharers == 1 or 2 * size <= limit.capacity(sharers) - limit.used())


def blank(rows: int, width: int, sharers: int = 1, device: torch.device = HOST) -> Tensor:
    """Return an uninitialised table. Fill it before making another, or it is not counted as used."""
    if device.type != "cpu":
        return torch.empty(rows, width, dtype=torch.float32, device=device)
    count = int(rows) * int(width)
    if not has_room(4 * count, sharers):
        flat = spill.on_disk((count,), np.float32)
    elif _recycles.get():
        return buffers.empty((int(rows), int(width)), torch.float32)
    else:
        flat = np.empty(count + LINE, np.float32)
        flat = flat[-(flat.ctypes.data // 4) % LINE :][:count]
    return torch.from_numpy(flat.reshape(rows, width))


def zeros(rows: int, width: int, device: torch.device = HOST) -> Tensor:
    return blank(rows, width, device=device).zero_()


def moved(table: Tensor, device: torch.device) -> Tensor:
    """Return the table itself if it is on that kind of device, else a copy there."""
    if table.device.type == device.type:
        return table
    return blank(len(table), table.shape[1], device=device).copy_(table)


def spans(table: Tensor, rows: int | None = None) -> Iterator[slice]:
    """Cut the table's rows, or so many like them, into pieces that are worth a call on its device."""
    if table.is_cpu:
        times = min(_MOST_ON_THE_HOST, torch.get_num_threads() // _THREADS_OF_A_PIECE)
    else:
        times = min(_MOST_ON_A_DEVICE, resident.bound() // _BOUND_OF_A_PIECE)
    cuts = list(pieces(len(table) if rows is None else rows, table.shape[1]))
    for first in range(0, len(cuts), step := max(1, times)):
        yield slice(cuts[first].start, cuts[first : first + step][-1].stop)


def mapped(function: Callable[..., Tensor], *tables: Tensor) -> Tensor:
    """Return `function(*tables)`, for a function that works row by row."""
    empty = function(*(table[:0] for table in tables))
    out = blank(len(tables[0]), empty.shape[1], device=empty.device)
    for span in spans(tables[0]):
        out[span] = function(*(table[span] for table in tables))
    return out


def rows_at(table: Tensor, rows: Array) -> Tensor:
    """Return `table[rows]`, for a piece's worth of rows."""
    return table.index_select(0, send(rows, table.device))


def taken(table: Tensor, rows: Array) -> Tensor:
    """Return `table[rows]`."""
    out = blank(len(rows), table.shape[1], device=table.device)
    return torch.index_select(table, 0, send(rows, table.device), out=out)


def put(table: Tensor, rows: Array, values: Callable[[Array], Tensor]) -> Tensor:
    """Set `table[rows] = values(rows)`, for distinct rows, and return the table."""
    for span in spans(table, len(rows)):
        table.index_copy_(0, send(rows[span], table.device).long(), values(rows[span]))
    return table
