"""Dates as people write them, as days since 1970."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from gtrain.arrays import Array
from gtrain.errors import InputError
from gtrain.graph.ids import Ids
from gtrain.readers.columns.column import Column, distinct, to_array
from gtrain.readers.columns.numbers import is_missing, is_number, read_numbers

_DAY = 86_400
SERIALS = 3_654, 73_051  # 1910 to 2100
_SERIAL_OF_1970 = 25_569
_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTH_NUMBERS = {name[:end]: number for number, name in enumerate(_MONTHS, 1) for end in (3, 4, None)}
_ISO = re.compile(r"\d{4}-\d\d-\d\d")
_WRITTEN = re.compile(
    r"(\d{1,4}|[a-z]{3,9})([./ -]) ?(\d{1,2}|[a-z]{3,9})[./ ,-] ?(\d{1,4})"
    r"(?:[ t,]+(\d\d?):(\d\d)(?::(\d\d)(?:[.,]\d+)?)? ?([ap]m)?(?: ?(?:z|utc|gmt))?)?"
)


def is_date(text: str) -> bool:
    return any(_seconds(text, day_first) is not None for day_first in (True, False))


def is_temporal(column: Column) -> bool:
    return pa.types.is_timestamp(column.values.type) or pa.types.is_date(column.values.type)


def read_serials(column: Column) -> Array | None:
    """Return the numbers, if all could be dates as spreadsheets count them: days since 1900."""
    first = column.values[:100].drop_null()[:1]
    if column.is_list or (len(first) and not is_number(str(first[0]))):
        return None
    try:
        numbers = read_numbers(column, None)
    except InputError:
        return None
    known = numbers[~np.isnan(numbers)]
    return numbers if len(known) and SERIALS[0] <= known.min() and known.max() < SERIALS[1] else None


def read_dates(
    column: Column, day_first: bool | None, hint: str = "Correct it."
) -> tuple[Array, bool | None]:
    """Return the days, NaN for gaps, and the order of day and month where the column showed it."""
    if is_temporal(column):
        stamps = column.values.cast(pa.timestamp("s", getattr(column.values.type, "tz", None)), safe=False)
        return to_array(stamps.cast(pa.int64())) / _DAY, None
    if (serials := read_serials(column)) is not None:
        return serials - _SERIAL_OF_1970, day_first
    texts, codes = distinct(column.text())
    orders = (True, False) if day_first is None else (day_first,)
    read = {order: np.fromiter(_all_seconds(Ids(texts), order), float, len(texts)) for order in orders}
    order = min(read, key=lambda order: np.isinf(read[order]).sum())
    seconds, other = read[order], read.get(not order, read[order])
    if np.isinf(seconds).any():
        raise column.fail(int(np.argmax(codes == np.isinf(seconds).argmax())), f"is no date. {hint}")
    differing = (seconds != other) & ~np.isnan(seconds)
    if differing.any() and not np.isinf(other).any():
        cell = int(np.argmax(codes == differing.argmax()))
        raise column.fail(cell, "can be read two ways. Set data.day_first to true or false.")
    return np.append(seconds / _DAY, np.nan)[codes], order if differing.any() else day_first


def _all_seconds(texts: Ids, day_first: bool) -> Iterator[float]:
    """Yield NaN for a gap, and infinity for what is no date."""
    for text in texts:
        seconds = np.nan if is_missing(text) else _seconds(text, day_first)
        yield np.inf if seconds is None else seconds


def _seconds(text: str, day_first: bool) -> float | None:
    """A time without a zone counts as UTC, so that the machine's zone changes nothing."""
    if _ISO.match(text):
        try:
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except ValueError:
            pass
    found = _WRITTEN.fullmatch(text.lower())
    try:
        return _moment(found, day_first).timestamp() if found else None
    except (ValueError, KeyError):
        return None


def _moment(found: re.Match[str], day_first: bool) -> datetime:
    first, mark, second, third, hour, minute, seconds, half = found.groups()
    if len(first) == 4 and first.isdigit():
        year, month, day = first, second, third
    elif second.isalpha() or (first.isdigit() and (day_first or mark == ".")):
        day, month, year = first, second, third
    else:
        month, day, year = first, second, third
    if len(year) == 2 and mark != ".":  # 1.2.10 is more often a version
        year = ("20" if year < "69" else "19") + year
    if len(year) != 4:
        raise ValueError(year)
    hours = int(hour) % 12 + (12 if half == "pm" else 0) if half else int(hour or 0)
    number = _MONTH_NUMBERS[month] if month.isalpha() else int(month)
    return datetime(int(year), number, int(day), hours, int(minute or 0), int(seconds or 0), tzinfo=UTC)
