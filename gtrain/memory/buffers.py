"""Reused memory for large CPU tensors: touching a fresh page costs more than most kernels do."""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from gtrain.arrays import Array

_SMALLEST = 1 << 18  # bytes; the allocator reuses smaller blocks by itself
_ALIGNMENT = 64
_HEADROOM = 1.08  # the next batch is a little larger half of the time

_idle: ContextVar[dict[int, Array] | None] = ContextVar("idle_buffers", default=None)


@contextmanager
def reusing() -> Iterator[None]:
    """Keep freed buffers for this thread's later tensors, and give them back on leaving."""
    outer = _idle.get()
    idle = {} if outer is None else outer
    token = _idle.set(idle)
    try:
        yield
    finally:
        _idle.reset(token)
        if outer is None:
            idle.clear()


def release() -> None:
    """Give back this thread's idle buffers."""
    if idle := _idle.get():
        idle.clear()


def _take(idle: dict[int, Array], size: int) -> Array:
    sizes = sorted((len(block), key) for key, block in list(idle.items()))
    for length, key in sizes:
        if size <= length <= 2 * size:
            return idle.pop(key)
    # Outgrown blocks go, so that the pool does not swell as sizes drift.
    for length, key in sizes:
        if size // 2 <= length < size:
            del idle[key]
            break
    return np.empty(int(size * _HEADROOM), np.uint8)


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return an uninitialised CPU tensor whose memory is reused once nothing refers to it."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST:
        return torch.empty(shape, dtype=dtype, device="cpu")
    idle = _idle.get()
    block = _take({} if idle is None else idle, size + _ALIGNMENT)
    start = -block.ctypes.data % _ALIGNMENT
    lease = block[start : start + size]  # the tensor's storage keeps this view alive
    if idle is not None:
        weakref.finalize(lease, idle.__setitem__, id(block), block).atexit = False
    storage = torch.from_numpy(lease).untyped_storage()
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an allocation failed. torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
