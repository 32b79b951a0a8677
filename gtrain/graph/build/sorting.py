"""Edges sorted by destination and source, with repeats merged, in time linear in their number.

One pass deals the edges into buckets by destination, and a radix sort then orders each bucket. Arrays are
only read and written in long runs, so those on disk need little of the page cache.
"""

from itertools import pairwise

import numpy as np

from gtrain.memory import spill
from gtrain.memory.chunks import pieces
from gtrain.kernels.jit import NO_VALUES
from gtrain.arrays import Array
from gtrain.kernels.jit import kernel

HALF = 32  # bits: a key has the destination in its upper half, and the source in its lower
LOWER = (1 << HALF) - 1
_DIGIT = 11  # bits that one pass sorts by
_DIGITS = 1 << _DIGIT
_BUCKET = 1 << 16  # edges, which the processor's cache holds


def sort_into(keys: Array, weights: Array, src: Array, dst: Array, weight: Array | None, rows: int) -> int:
    """Write the edges at the start of `keys` and `weights`, and return how many they have become.

    Destinations are below `rows`. The weights of repeats add, and an edge of no weight is left out.
    """
    if not len(src):
        return 0
    weights = NO_VALUES if weight is None else weights
    shift = max(0, (rows - 1).bit_length() - min(_DIGIT, (len(src) // _BUCKET).bit_length()))
    sizes = np.zeros(((rows - 1) >> shift) + 1, np.int64)
    for part in pieces(len(dst)):
        sizes += np.bincount(dst[part].astype(np.int64) >> shift, minlength=len(sizes))
    starts = np.concatenate([[0], np.cumsum(sizes)])
    free = starts.copy()
    for part in pieces(len(dst)):
        packed = dst[part].astype(np.int64) << HALF | src[part].astype(np.int64)
        values = NO_VALUES if weight is None else weight[part].astype(np.float32)
        _deal(packed, values, HALF + shift, free, keys, weights)
    spare_keys = spill.zeros(sizes.max(), np.int64)
    spare_weights = NO_VALUES if weight is None else spill.zeros(sizes.max(), np.float32)
    count = 0
    for start, stop in pairwise(starts.tolist()):
        bucket = keys[start:stop], weights[start:stop]
        spare = spare_keys[: stop - start], spare_weights[: stop - start]
        for place in _unsorted_digits(bucket[0]):
            _deal(*bucket, place, _digit_starts(bucket[0], place), *spare)
            bucket, spare = spare, bucket
        count = _merge_repeats(*bucket, keys, weights, count)
    return count


def _unsorted_digits(keys: Array) -> list[int]:
    """Return the lowest bit of each digit that the keys must still be sorted by."""
    bits, places = _unsorted_bits(keys), []
    while bits:
        places.append(place := (bits & -bits).bit_length() - 1)
        bits &= -1 << place + _DIGIT
    return places


@kernel
def _unsorted_bits(keys: Array) -> int:
    """Edges often come in the order of one of their ends, which the passes keep."""
    differing = falls = source_falls = 0
    for edge in range(1, len(keys)):
        differing |= keys[edge] ^ keys[edge - 1]
        falls += keys[edge] < keys[edge - 1]
        source_falls += keys[edge] & LOWER < keys[edge - 1] & LOWER
    return 0 if not falls else differing if source_falls else differing & ~LOWER


@kernel
def _digit_starts(keys: Array, place: int) -> Array:
    starts = np.zeros(_DIGITS + 1, np.int64)
    for key in keys:
        starts[(key >> place & _DIGITS - 1) + 1] += 1
    for digit in range(_DIGITS):
        starts[digit + 1] += starts[digit]
    return starts


@kernel
def _deal(keys: Array, weights: Array, place: int, free: Array, to_keys: Array, to_weights: Array) -> None:
    for edge in range(len(keys)):
        digit = keys[edge] >> place & _DIGITS - 1
        position = free[digit]
        free[digit] = position + 1
        to_keys[position] = keys[edge]
        if len(weights):
            to_weights[position] = weights[edge]


@kernel
def _merge_repeats(keys: Array, weights: Array, to_keys: Array, to_weights: Array, count: int) -> int:
    """May write where it reads, since it never gets ahead."""
    total = 0.0
    for edge in range(len(keys)):
        total += weights[edge] if len(weights) else 1.0
        if total and (edge + 1 == len(keys) or keys[edge + 1] != keys[edge]):
            to_keys[count] = keys[edge]
            if len(weights):
                to_weights[count] = total
            count += 1
            total = 0.0
    return count
