"""Numbers as people write them: 1,234.5, 1.234,5, (12), 3 kg."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtrain.arrays import Array
from gtrain.graph.ids import Ids
from gtrain.memory.arrow import chunks, even_chunks, is_one_chunk
from gtrain.readers.columns.column import TEXT, Column, distinct, to_array

_WORDS = ("na", "n/a", "n.a.", "nan", "null", "none", "nil", "<na>", "nat", "\\n", "-", "--", "?", ".")
MISSING = frozenset((*_WORDS, "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"))
GAPS = pa.array(sorted(MISSING), pa.large_string())
_CURRENCY = "[$€£¥₹]"
_SHAPE = re.compile(
    rf"(?P<sign>[+-]?)(?P<before>{_CURRENCY}?) ?(?P<inner>-?)(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)"
    rf"(?P<power>e[+-]?\d+)?(?P<after>-?)(?P<unit> ?(?:%|{_CURRENCY})| [^\W\d]{{1,4}}|[kmc]?[gml])?",
    re.ASCII,
)
_DIGITS = {
    "point": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:,\d\d)*(?:[,' ]\d{3})+)(?:\.\d*)?"),
    "comma": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:[.' ]\d{3})+)(?:,\d*)?"),
}
_TO_FLOATS = pc.CastOptions.unsafe(pa.float64())
_PLAIN = {"point": str.maketrans("", "", ",' "), "comma": str.maketrans(",", ".", ".' ")}
_WIDE = 64  # columns
_MOST_AT_ONCE = 256  # so that one column of words slows down only so many


class _Reading(NamedTuple):
    """What one text means under each decimal mark; None where it cannot be read so."""

    point: float | None
    comma: float | None
    unit: str = ""


def is_missing(text: str) -> bool:
    return text.casefold() in MISSING


def is_number(text: str) -> bool:
    return _read(text)[:2] != (None, None)


def plain_numbers(values: pa.Array) -> Array | None:
    """Return the numbers, if all cells hold one in the form that programs write."""
    try:
        return _as_floats(values)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def has_fractions(values: pa.Array) -> bool:
    """Whether all are plain numbers, and not all whole: surely measurements."""
    numbers = plain_numbers(values)
    return numbers is not None and bool((numbers > np.floor(numbers)).any())


def unit_of(text: str) -> str:
    return _read(text).unit


def _read(text: str) -> _Reading:
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-")
    if text in MISSING:
        return _Reading(np.nan, np.nan)
    if text.lstrip("+-") in ("inf", "infinity", "∞"):
        return _Reading(np.inf, np.inf)
    bracketed = text.startswith("(") and text.endswith(")")
    if not (found := _SHAPE.fullmatch(text[1:-1] if bracketed else text)):
        return _Reading(None, None)
    sign = "-" if bracketed or "-" in found["sign"] + found["inner"] + found["after"] else ""
    point, comma = (
        float(sign + found["digits"].translate(_PLAIN[mark]) + (found["power"] or ""))
        if _DIGITS[mark].fullmatch(found["digits"])
        else None
        for mark in ("point", "comma")
    )
    return _Reading(point, comma, (found["before"] + (found["unit"] or "")).strip())


def read_numbers(column: Column, decimal: str | None, hint: str = "Correct it.") -> Array:
    """Return finite float64 numbers, and NaN for gaps."""
    return read_marked(column, decimal, set(), hint)[0]


def read_marked(
    column: Column, decimal: str | None, units: set[str], hint: str, trained: str | None = None
) -> tuple[Array, str | None]:
    """Return the numbers, and the decimal mark that later cells must use, if these settled one.

    `units` holds the unit of earlier cells, if any, and is updated with that of these.
    `trained` is the mark of the training data. It holds unless `decimal` is given.
    """
    mark = decimal or trained
    may_have_commas = mark == "comma" or (mark is None and column.separator == ";")
    numbers = None if may_have_commas and column.values.type == TEXT else plain_numbers(column.values)
    if numbers is None:
        numbers, decimal = _written(column, decimal, trained, units, hint)
    elif decimal is None and column.values.type == TEXT:
        decimal = "point" if pc.any(pc.match_substring(column.values, ".")).as_py() else None
    if len(bad := np.flatnonzero(np.abs(numbers) > np.finfo(np.float32).max)):
        raise column.fail(bad[0], "is infinite, or too large. Correct it, or leave the cell empty.")
    return numbers, decimal


def _as_floats(values: pa.Array) -> Array:
    """Cast to float64 a chunk at a time, so that a column of words fails early."""
    if is_one_chunk(values):
        return to_array(pc.call_function("cast", [values], _TO_FLOATS))
    numbers = np.empty(len(values))
    for chunk in chunks(values):
        numbers[chunk] = to_array(values[chunk].cast(pa.float64(), safe=False))
    return numbers


def _written(
    column: Column, decimal: str | None, trained: str | None, earlier: set[str], hint: str
) -> tuple[Array, str | None]:
    texts, codes = distinct(column.text())
    numbers = {mark: np.full(len(texts) + 1, np.nan) for mark in _DIGITS}  # the last is for gaps
    failed = {mark: np.zeros(len(texts), bool) for mark in _DIGITS}
    units, two_ways = dict.fromkeys(earlier, -1), None  # each with the first text that has it
    for code, text in enumerate(Ids(texts)):
        point, comma, unit = _read(text)
        for mark, number in (("point", point), ("comma", comma)):
            if number is None:
                failed[mark][code] = True
            else:
                numbers[mark][code] = number
        if unit:
            units.setdefault(unit, code)
        # A comma-separated file is taken to have decimal points.
        doubtful = column.separator == ";" or (column.separator != "," and "," in text)
        if two_ways is None and doubtful and point != comma and point == point:
            two_ways = code

    def cell(code: int) -> int:
        return int(np.argmax(codes == code))

    mark = decimal or min(failed, key=lambda mark: (failed[mark].sum(), mark != trained))
    # Another mark than in training is taken only where no cell would mean something else by it.
    if (
        trained
        and not decimal
        and mark != trained
        and (np.abs(numbers["point"] - numbers["comma"]) > 0).any()
    ):
        hint = f"The training data had one. If this file has a decimal {mark}, set data.decimal={mark}."
        mark = trained
    if failed[mark].any():
        raise column.fail(cell(int(failed[mark].argmax())), f"is no number with a decimal {mark}. {hint}")
    if len(units) > 1:
        usual = next(iter(units))
        raise column.fail(cell(max(units.values())), f"has another unit than {usual!r}. {hint}")
    earlier.update(units)
    settled = decimal is not None or any(map(np.any, failed.values()))
    if not settled and not trained and two_ways is not None:
        raise column.fail(cell(two_ways), "can be read two ways. Set data.decimal to point or comma.")
    alike = np.array_equal(numbers["point"], numbers["comma"], equal_nan=True)
    return numbers[mark][codes], mark if settled or not alike else None


class Plain(NamedTuple):
    """A column's numbers, NaN for gaps, and the decimal mark if its text has one."""

    numbers: Array
    decimal: str | None


def plain_columns(columns: Sequence[Column], decimal: str | None) -> Iterator[Plain | None]:
    """Yield each column's numbers, or None if it must be read alone. A wide table's are parsed in bulk."""
    for (kind, separator), alike in groupby(columns, lambda column: (column.values.type, column.separator)):
        same = list(alike)
        is_plain = kind == TEXT and (decimal or separator) not in ("comma", ";")
        if len(same) < _WIDE or not (is_plain or pa.types.is_floating(kind) or pa.types.is_integer(kind)):
            yield from [None] * len(same)
            continue
        for start in range(0, len(same), _MOST_AT_ONCE):
            some = same[start : start + _MOST_AT_ONCE]
            for chunk in even_chunks(len(some), 16 * len(same[0])):
                yield from _parsed(some[chunk])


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
