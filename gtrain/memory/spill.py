"""Arrays that lie in memory if they fit, and else in mapped temporary files."""

import errno
import math
import mmap
import os
import tempfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gtrain.errors import InputError
from gtrain.memory.limit import check_mapping, fits
from gtrain.memory.scratch import OTHER_SCRATCH, check_scratch, mib, scratch_folder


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


def _size(shape: tuple[int, ...], dtype: Any) -> int:
    return math.prod(map(int, shape)) * np.dtype(dtype).itemsize
