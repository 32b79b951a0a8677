"""Columns of plain numbers, parsed many at once. In a wide table, a call to Arrow for each is too slow."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtrain.arrays import Array
from gtrain.memory.arrow import even_runs
from gtrain.readers.columns.column import TEXT, Column, to_array
from gtrain.readers.columns.numbers import GAPS, plain_numbers

_WIDE = 64  # columns
_MOST_AT_ONCE = 256  # so that one column of words slows down only so many


class Plain(NamedTuple):
    """A column's numbers, NaN for gaps, and the decimal mark if its text has one."""

    numbers: Array
    decimal: str | None


def plain_columns(columns: Sequence[Column], decimal: str | None) -> Iterator[Plain | None]:
    """Yield for each column its numbers, or None if it has to be read on its own."""
    for (kind, separator), alike in groupby(columns, lambda column: (column.values.type, column.separator)):
        same = list(alike)
        is_plain = kind == TEXT and (decimal or separator) not in ("comma", ";")
        if len(same) < _WIDE or not (is_plain or pa.types.is_floating(kind) or pa.types.is_integer(kind)):
            yield from [None] * len(same)
            continue
        for start in range(0, len(same), _MOST_AT_ONCE):
            some = same[start : start + _MOST_AT_ONCE]
            for run in even_runs(len(some), 16 * len(same[0])):
                yield from _parsed(some[run])


def _parsed(columns: list[Column]) -> Sequence[Plain | None]:
    shape = len(columns), len(columns[0])
    if len(columns) == 1:  # a long one
        return [None]
    values = pa.concat_arrays([column.values for column in columns])
    numbers = plain_numbers(values)
    if numbers is None and values.type == TEXT:
        numbers = plain_numbers(pc.if_else(pc.is_in(pc.utf8_lower(values), GAPS), None, values))
    if numbers is None:
        return [None] * len(columns)

    def anywhere(pattern: str) -> Array:
        if values.type != TEXT:
            return np.zeros(len(columns), bool)
        found = pc.match_substring_regex(values, pattern).fill_null(False)
        return np.asarray(to_array(found).reshape(shape).any(axis=1))

    numbers = numbers.reshape(shape)
    odd = anywhere(r"^0\d") | (np.abs(numbers) > np.finfo(np.float32).max).any(axis=1)  # codes, and errors
    return [
        None if is_odd else Plain(row, "point" if has_point else None)
        for row, is_odd, has_point in zip(numbers, odd, anywhere(r"\d\.|\.\d"), strict=True)
    ]
