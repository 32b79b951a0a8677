"""Where a table starts among the first rows of a file or sheet, and whether it names its columns."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gtrain.errors import InputError
from gtrain.graph.ids import Ids
from gtrain.readers.columns.column import loose, names_of, some
from gtrain.readers.columns.numbers import is_number

log = logging.getLogger("gtrain")

Record = list[str]
_PREAMBLE = 30  # rows that may stand above the header
_COMMENT = re.compile(r"[#%](\s|$|[#%])|```|sep=")
_ROW_COUNT = re.compile(r"\(\d+ rows?( affected)?\)")  # with which psql and sqlcmd end


@dataclass(frozen=True, eq=False)
class Expected:
    """What is known of a table before it is opened."""

    role: str  # "nodes", "edges", "labels" and so on; also the name of its sheet in a workbook
    names: Sequence[Sequence[str]] = ()  # for each column that is looked for, what it may be called
    ids: Sequence[Ids] = ()  # that its cells may hold
    header: bool | None = None
    encoding: str | None = None
    trained: Sequence[str] | None = None  # the first names of its header in training; empty if it had none
    ragged: bool = False  # each row has an id, and then any number of labels


class Head(NamedTuple):
    """A table's column names, and where its data starts."""

    names: list[str]
    start: int  # the first record that holds data
    has_header: bool


def is_blank(record: Record) -> bool:
    text = " ".join(record).strip()
    return not text or record[0].strip() == "```" or _ROW_COUNT.fullmatch(text) is not None


def is_comment(record: Record) -> bool:
    return _COMMENT.match(record[0]) is not None


def find_head(records: list[Record], source: str, expected: Expected, *, row_names: bool = False) -> Head:
    """With `row_names`, a header may leave the first column unnamed, as R writes it."""
    rows = {n: [cell.strip() for cell in record] for n, record in enumerate(records) if not is_blank(record)}
    if not rows:
        raise InputError(f"{source} is empty. Export it again.")
    start = next((n for n, row in rows.items() if not is_comment(row)), max(rows) + 1)
    body = [row for n, row in rows.items() if n >= start]
    at = None if expected.header is False else _header_row(rows, start, source, expected)
    if at is None:
        lengths = Counter(map(_length, body))
        is_even = len(set(map(len, body))) <= 1
        width = max(lengths, default=1) if is_even else lengths.most_common(1)[0][0]
        return Head([str(number + 1) for number in range(width)], start, False)
    if at > start:
        log.info(f"{source}: the header is row {at + 1}, and what stands above it is skipped.")
    names, below = rows[at], [row for n, row in rows.items() if n > at]
    names = [names[0].lstrip("#% ") if is_comment(names) else names[0], *names[1:]]
    if row_names and below and all(len(row) == _length(row) == len(names) + 1 for row in below):
        names = ["", *names]
    width = max(_length(row) for row in (names, *below) if len(row) == len(names))
    return Head(names[:width], at + 1, True)


def _length(row: Record) -> int:
    return next((length for length in range(len(row), 0, -1) if row[length - 1]), 0)


def _header_row(rows: dict[int, Record], start: int, source: str, expected: Expected) -> int | None:
    def named(row: Record) -> int:
        cells = {loose(name) for cell in row for name in names_of(cell.lstrip("#% "))}
        known = sum(
            any(loose(name) in cells for name in names if name not in places) for names in expected.names
        )
        return max(known, sum(loose(name) in cells for name in expected.trained or ()))

    top = list(rows)[:_PREAMBLE]
    width = len({column for n, row in rows.items() if n >= start for column, cell in enumerate(row) if cell})
    # A key such as data.src=1 gives a column's place, unless a 0 shows that the names are pandas' numbers.
    sought = {name for names in expected.names for name in names}
    places = set() if "0" in sought else sought & {str(n + 1) for n in range(width)}
    for n in top:
        if named(rows[n]) >= 2 and (n >= start or _length(rows[n]) == width):
            return n
    # The first cell counts even if it is empty, as an index column often has no name.
    full = (n for n in top if n >= start and 1 + sum(map(bool, rows[n][1:])) > width / 2)
    if (first := next(full, None)) is None:
        return None
    row, below = rows[first], [row for n, row in rows.items() if n > first]
    if expected.header:
        return first
    if len(places.intersection(row)) > 1 and row == [str(n) for n in range(len(row))]:
        log.warning(
            f"{source}: its first row is read as data. If it names the columns, set data.header=true."
        )
    if any((ids.find(row) >= 0).any() for ids in expected.ids) and not any(
        ids.find(row[:1])[0] < 0 < named(row) for ids in expected.ids
    ):
        return None
    return first if named(row) or _looks_like_names(row, below, source, expected) else None


def _looks_like_names(row: Record, below: list[Record], source: str, expected: Expected) -> bool:
    columns = [(cell, [r[n] for r in below if n < len(r) and r[n]]) for n, cell in enumerate(row) if cell]
    above_numbers = (cells and not is_number(cell) and all(map(is_number, cells)) for cell, cells in columns)
    if expected.trained is not None and not expected.trained:
        return all(above_numbers)
    if any(above_numbers):
        return True
    if any(is_number(cell) or cell in cells or "://" in cell for cell, cells in columns):
        return False
    if any(cells and not _has_digit(cell) and all(map(_has_digit, cells)) for cell, cells in columns):
        return True
    if any(len(ids) for ids in expected.ids):  # none of which this row holds
        return True
    later = {cell for _, cells in columns for cell in cells}
    if later.intersection(row) or all(map(_has_digit, row)):
        return False
    guess = expected.role != "edges"
    log.warning(
        f"{source}: its first row ({some(row, 4)}) is read as {'column names' if guess else 'data'}. "
        f"If that is wrong, set data.header={str(not guess).lower()}."
    )
    return guess


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))
