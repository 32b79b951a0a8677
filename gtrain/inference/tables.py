"""Tables of floats with a row a node. They lie on disk when they must, and are worked on a span at a time."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from gtrain import memory
from gtrain.kernels import buffers
from gtrain.kernels.jit import Array

WORKING_BYTES = 64 << 20  # a table in memory must leave room for the work on it
_FLOATS_OF_A_SPAN = 1 << 19
_LINE = 16  # floats; rows that start on a cache line are read faster
_SMALL = 1 << 20  # bytes


def has_room(size: int) -> bool:
    """Tell whether so many bytes should be held in memory."""
    if memory.fits(size if size <= _SMALL else size + WORKING_BYTES):
        return True
    buffers.release()
    return memory.fits(size + WORKING_BYTES)


def blank(rows: int, width: int) -> Tensor:
    """Return a table to fill before the next is made: until then it does not count as used memory."""
    count = int(rows) * int(width)
    if has_room(4 * count):
        flat = np.empty(count + _LINE, np.float32)
        flat = flat[-(flat.ctypes.data // 4) % _LINE :][:count]
    else:
        flat = memory.on_disk((count,), np.float32)
    return torch.from_numpy(flat.reshape(rows, width))


def zeros(rows: int, width: int) -> Tensor:
    return blank(rows, width).zero_()


def spans(rows: int, width: int) -> Iterator[slice]:
    """Yield at least one. They depend on the shape alone, so that no sum depends on the memory."""
    step = max(1, _FLOATS_OF_A_SPAN // max(1, width))
    return (slice(start, min(start + step, rows)) for start in range(0, max(1, rows), step))


def mapped(function: Callable[..., Tensor], *tables: Tensor) -> Tensor:
    """Return `function(*tables)`, for a function that works row by row."""
    out = None
    for span in spans(*tables[0].shape):
        rows = function(*(table[span] for table in tables))
        out = blank(len(tables[0]), rows.shape[1]) if out is None else out
        out[span] = rows
    assert out is not None
    return out


def taken(table: Tensor, rows: Array) -> Tensor:
    """Return `table[rows]`."""
    return torch.index_select(table, 0, torch.from_numpy(rows), out=blank(len(rows), table.shape[1]))


def put(table: Tensor, rows: Array, values: Callable[[Array], Tensor]) -> Tensor:
    """Set `table[rows] = values(rows)`, for distinct rows, and return the table."""
    for span in spans(len(rows), table.shape[1]):
        table.index_copy_(0, torch.from_numpy(rows[span]).long(), values(rows[span]))
    return table
