"""Work on arrays a piece at a time, so that one larger than memory is never copied into it."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gtrain.arrays import Array
from gtrain.memory import spill

AT_ONCE = 1 << 18  # elements


def pieces(count: int, width: int = 1) -> Iterator[slice]:
    """Split `count` rows of `width` elements into slices of about `AT_ONCE` elements."""
    step = max(1, AT_ONCE // max(1, width))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def pieces_of(array: Any) -> Iterator[slice]:
    return pieces(len(array), math.prod(array.shape[1:]))


def row_pieces(indptr: Array, times: int = 1) -> Iterator[slice]:
    """Split a CSR's rows into slices of about `times * AT_ONCE` entries, with at least one row each."""
    start = 0
    rows = len(indptr) - 1
    most = times * AT_ONCE
    while start < rows:
        ahead = indptr[start : start + most + 1]
        stop = start + max(1, int(np.searchsorted(ahead, int(ahead[0]) + most, "right")) - 1)
        yield slice(start, stop)
        start = stop


def first_where(array: Array, test: Callable[[Array], Array]) -> tuple[int, ...] | None:
    """Return the index of the first element for which `test` is true."""
    for part in pieces_of(array):
        if (found := test(array[part])).any():
            row, *rest = map(int, np.unravel_index(found.argmax(), found.shape))
            return part.start + row, *rest
    return None


def computed(array: Array, function: Callable[[Array], Array], dtype: Any = None) -> Array:
    """Return `function(array)`, for a function that treats each row by itself."""
    sample = function(array[:0])
    out = spill.zeros((len(array), *sample.shape[1:]), dtype or sample.dtype)
    for part in pieces(len(array), max(math.prod(array.shape[1:]), math.prod(out.shape[1:]))):
        out[part] = function(array[part])
    return out


def converted(array: Array, dtype: Any) -> Array:
    """Return the array as contiguous, writable `dtype`, copying only if it is not."""
    return array if array.dtype == dtype and array.flags.carray else computed(array, np.asarray, dtype)


def taken(array: Array, rows: Array) -> Array:
    return computed(rows, lambda some: array[some])


def kept(array: Array, keep: Array) -> Array:
    """Return `array[keep]`, for a mask."""
    blocks = (array[part][keep[part]] for part in pieces_of(array))
    return filled(spill.zeros((int(np.count_nonzero(keep)), *array.shape[1:]), array.dtype), blocks)


def filled(out: Array, blocks: Iterable[Array]) -> Array:
    count = 0
    for block in blocks:
        out[count : count + len(block)] = block
        count += len(block)
    return out


def joined(blocks: Iterable[Array]) -> Array:
    """Concatenate one or more arrays whose total length is not known beforehand."""
    out, count = np.empty(0), 0
    for block in blocks:
        if not count:
            out = block[:0]
        if count + len(block) > len(out):
            out = filled(spill.zeros((count * 3 // 2 + len(block), *out.shape[1:]), out.dtype), [out[:count]])
        out[count : count + len(block)] = block
        count += len(block)
    return out[:count]


def distinct(array: Array) -> Array:
    """As `np.unique`, for an array with few different values."""
    found = array[:0]
    for part in pieces_of(array):
        found = np.union1d(found, array[part])
    return found


def rows_of_entries(indptr: Array) -> Array:
    """Return the row of each entry of a CSR."""
    blocks = (
        np.repeat(
            np.arange(rows.start, rows.stop, dtype=np.int32), np.diff(indptr[rows.start : rows.stop + 1])
        )
        for rows in row_pieces(indptr)
    )
    return filled(spill.zeros(int(indptr[-1]), np.int32), blocks)


def accumulate(counts: Array) -> None:
    """Turn counts into their running sum."""
    total = 0
    for part in pieces_of(counts):
        counts[part] = total + np.cumsum(counts[part])
        total = counts[part.stop - 1]
