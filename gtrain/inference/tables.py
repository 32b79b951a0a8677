"""Tables of floats with a row a node. They lie on disk when they must, and are worked on in pieces."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gtrain import memory
from gtrain.graph.pieces import pieces, pieces_of
from gtrain.kernels import buffers
from gtrain.kernels.jit import Array

LINE = 16  # floats; rows that start on a cache line are read faster


def has_room(size: int, sharers: int = 1) -> bool:
    """Tell whether so many bytes should be held in memory, when `sharers` processes ask at the same time."""
    if not memory.fits(size):
        buffers.release()
    return memory.fits(size) and (sharers == 1 or 2 * size <= memory.capacity(sharers) - memory.used())


def blank(rows: int, width: int, sharers: int = 1) -> Tensor:
    """Return a table to fill before the next is made: until then it does not count as used memory."""
    count = int(rows) * int(width)
    if has_room(4 * count, sharers):
        flat = np.empty(count + LINE, np.float32)
        flat = flat[-(flat.ctypes.data // 4) % LINE :][:count]
    else:
        flat = memory.on_disk((count,), np.float32)
    return torch.from_numpy(flat.reshape(rows, width))


def zeros(rows: int, width: int) -> Tensor:
    return blank(rows, width).zero_()


def mapped(function: Callable[..., Tensor], *tables: Tensor) -> Tensor:
    """Return `function(*tables)`, for a function that works row by row."""
    out = blank(len(tables[0]), function(*(table[:0] for table in tables)).shape[1])
    for span in pieces_of(tables[0]):
        out[span] = function(*(table[span] for table in tables))
    return out


def taken(table: Tensor, rows: Array) -> Tensor:
    """Return `table[rows]`."""
    return torch.index_select(table, 0, torch.from_numpy(rows), out=blank(len(rows), table.shape[1]))


def put(table: Tensor, rows: Array, values: Callable[[Array], Tensor]) -> Tensor:
    """Set `table[rows] = values(rows)`, for distinct rows, and return the table."""
    for span in pieces(len(rows), table.shape[1]):
        table.index_copy_(0, torch.from_numpy(rows[span]).long(), values(rows[span]))
    return table
