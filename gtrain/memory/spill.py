"""Allocates arrays in RAM, or in mapped temporary files when RAM is short.

`limit.fits` decides, for every array. A `SpillArena` also tries to leave half of the memory free, because a
reader does not know yet how much the later steps will need.
"""

import errno
import math
import mmap
import os
import tempfile
from typing import Any

import numpy as np

from gtrain.arrays import Array
from gtrain.errors import InputError
from gtrain.memory import limit, scratch

_SMALL = 1 << 20  # bytes that a spill arena may always hold in memory
_LEAST_FILE = 1 << 24
_ALIGNMENT = 64


def zeros(shape: int | tuple[int, ...], dtype: Any) -> Array:
    """Return zeros in memory if they fit, else on disk."""
    shape = shape if isinstance(shape, tuple) else (shape,)
    if not limit.fits(_size(shape, dtype)):
        return on_disk(shape, dtype)
    array = np.zeros(shape, dtype)
    if not array.dtype.hasobject:  # which numpy has written already
        array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] = 0  # or `room` would not count it yet
    return array


def on_disk(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return zeros in a mapped, unnamed file. It is deleted with the array, or when the process dies."""
    if not (size := _size(shape, dtype)):
        return np.zeros(shape, dtype)
    limit.check_mapping(size, "An array")
    scratch.check_scratch(size, "An array that does not fit in memory")
    with tempfile.TemporaryFile(dir=(folder := scratch.scratch_folder())) as file:
        file.truncate(size)
        try:
            if hasattr(os, "posix_fallocate"):  # a full disk would otherwise kill the process, by SIGBUS
                os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise InputError(
                    f"{folder} has no room for {scratch.mib(size)}. {scratch.OTHER_SCRATCH}"
                ) from None
        return np.frombuffer(mmap.mmap(file.fileno(), size), dtype).reshape(shape)


def _size(shape: tuple[int, ...], dtype: Any) -> int:
    return math.prod(map(int, shape)) * np.dtype(dtype).itemsize


class SpillArena:
    """Allocates many arrays from a few large slabs, in RAM or on disk, to save file descriptors.

    A slab is freed with the last of its arrays.
    """

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._taken = 0

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Array:
        shape = shape if isinstance(shape, tuple) else (shape,)
        if not (size := _size(shape, dtype)):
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
        return on_disk((max(size, _LEAST_FILE) if self._taken else size,), np.uint8)


def grown(array: Array, length: int) -> Array:
    """Return the array if it has this length at least, or else a longer copy that ends in zeros."""
    if length <= len(array) and array.flags.writeable:
        return array
    longer = SpillArena().zeros(max(length, len(array) * 3 // 2), array.dtype)
    longer[: len(array)] = array
    return longer


def _is_plenty(size: int) -> bool:
    """Tell whether a slab fits with half of the memory left free, or fits at all where it cannot spill."""
    half_is_free = limit.used() + 2 * size <= limit.room()
    return (half_is_free or not scratch.can_spill(max(size, _LEAST_FILE))) and limit.fits(size)
