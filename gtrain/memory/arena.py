"""Room for what a reader gathers: many arrays, in memory while there is plenty of it, and else on disk."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from gtrain.arrays import Array
from gtrain.memory import limit, scratch, spill

_SMALL = 1 << 20  # bytes that a spill arena may always hold in memory
_LEAST_FILE = 1 << 24
_ALIGNMENT = 64


class SpillArena:
    """Cuts arrays from slabs, as each file takes a descriptor. A slab goes with the last of its arrays."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._taken = 0

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        shape = shape if isinstance(shape, tuple) else (shape,)
        if not (size := math.prod(map(int, shape)) * np.dtype(dtype).itemsize):
            return np.zeros(shape, dtype)
        if size > len(self._free):
            self._free = self._slab(max(size, self._taken // 8))
        place, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        self._taken += size
        return np.frombuffer(place.data, dtype).reshape(shape)  # not a view: scipy copies those of slabs

    def put(self, array: Array) -> Array:
        copy = self.zeros(array.shape, array.dtype)
        copy[...] = array
        return copy

    def _slab(self, size: int) -> Array:
        if self._taken + size <= _SMALL or _is_plenty(size):
            return np.full(size, 0, np.uint8)  # written to, so that it counts at once
        return spill.on_disk((max(size, _LEAST_FILE) if self._taken else size,), np.uint8)


def zeros(shape: int | tuple[int, ...], dtype: Any) -> Array:
    return SpillArena().zeros(shape, dtype)


def grown(array: Array, length: int) -> Array:
    """Return the array if it has this length at least, or else a longer copy that ends in zeros."""
    if length <= len(array) and array.flags.writeable:
        return array
    longer = zeros(max(length, len(array) * 3 // 2), array.dtype)
    longer[: len(array)] = array
    return longer


def need(size: int, what: str) -> None:
    """Refuse work that must be done in memory, if there is no room for it."""
    if size > 8 * _SMALL and size > limit.room():
        release()
        limit.need(size, what, spare=max(0, size - limit.used()))  # shelves may take half of a bound


def release() -> None:
    """Return the idle memory of both allocators to the system."""
    pa.default_memory_pool().release_unused()
    limit.trim()


def _is_plenty(size: int) -> bool:
    """Half of the memory stays free, if the disk allows. How much the later steps need is not known yet."""
    half_is_free = limit.used() + 2 * size <= limit.room()
    return (half_is_free or not scratch.can_spill(max(size, _LEAST_FILE))) and limit.fits(size)
