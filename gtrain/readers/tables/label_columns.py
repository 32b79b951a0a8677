"""A table of labels that spreads a row's labels over several columns."""

import logging
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtrain.arrays import Array
from gtrain.memory.arrow import even_runs, joined
from gtrain.readers.columns.column import TEXT, Column, loose, some, to_array
from gtrain.readers.tables.readings import LabelForm, Reading
from gtrain.readers.tables.table import Table

log = logging.getLogger("gtrain")

_NUMBERED = re.compile(r"(label|class|target)s?[_.]?\d*")
_SAMPLE = 1000  # rows
_YES = pa.array(["1", "1.0", "true", "yes", "y", "x"], TEXT)
_NO = pa.array(["0", "0.0", "false", "no", "n"], TEXT)


def joined_labels(table: Table, reading: Reading) -> tuple[Column, list[str]] | None:
    """Return the labels as one column, and the columns that they came from. `table` has no ids or split.

    Either the cells name classes (`label_1`, `label_2`), or each column is a class with cells of 0 and 1.
    """
    numbered = [name for name in table.columns if _NUMBERED.fullmatch(loose(name))]
    known = reading.labels is not None
    if not known and len(table.columns) > 1:
        reading.labels = _form(table, numbered)
    if reading.labels is None or not table.columns or any(c.is_list for c in table.by_name().values()):
        return None
    if reading.labels == "cells" and numbered:
        table = table.only(numbered)
    parts = (table.cut(run) for run in even_runs(len(table), 16 * len(table.columns)))
    (values,) = joined([_labels(part, reading.labels)] for part in parts)
    names = list(table.columns)
    how = "one label a node" if reading.labels == "one-hot" else "several labels a node"
    say = log.info if numbered or known else log.warning
    say(f"{table.source}: the columns {some(names)} give {how}. --label names a single one.")
    return replace(table[names[0]], values=values), names


def _form(table: Table, numbered: list[str]) -> LabelForm | None:
    if all(_are_marks(column).all() for column in table.by_name().values()):
        ticks = sum(_among(column, _YES).astype(np.int32) for column in table.by_name().values())
        return "marks" if np.max(ticks) > 1 else "one-hot"
    if table.has_header:
        return "cells" if len(numbered) > 1 else None
    # Without names, a further column may as well hold a split or a confidence.
    rows = zip(*(column.text()[:_SAMPLE].to_pylist() for column in table.by_name().values()), strict=True)
    return "cells" if are_labels([[cell for cell in row if cell] for row in rows]) else None


def are_labels(rows: list[list[str]]) -> bool:
    """Whether the later cells of these rows are classes like the first, and not `York` after `New`."""
    first, later = {cell for row in rows for cell in row[:1]}, {cell for row in rows for cell in row[1:]}
    return bool(later) and 2 * len(later & first) >= len(later) and all(len(set(r)) == len(r) for r in rows)


def _among(column: Column, words: pa.Array) -> Array:
    return to_array(pc.is_in(pc.utf8_lower(column.text()), words))


def _are_marks(column: Column) -> Array:
    return _among(column, _YES) | _among(column, _NO) | ~column.filled


def _labels(table: Table, form: LabelForm) -> pa.Array:
    columns = list(table.by_name().values())
    filled = np.column_stack([column.filled for column in columns])
    if form == "cells":
        chosen = filled
        rows, places = np.nonzero(chosen)
        names = pa.concat_arrays([column.text() for column in columns]).take(places * len(table) + rows)
    else:
        for column in columns:
            if not (fitting := _are_marks(column)).all():
                raise column.fail(int(fitting.argmin()), "is neither 0 nor 1. Correct it.")
        chosen = np.column_stack([_among(column, _YES) for column in columns])
        names = pa.array(list(table.columns), TEXT).take(np.nonzero(chosen)[1])
    counts = chosen.sum(axis=1)
    starts = np.append(0, np.cumsum(counts))
    if form == "one-hot" and counts.max(initial=0) <= 1:
        return names.take(pa.array(starts[:-1], mask=counts == 0))
    return pa.LargeListArray.from_arrays(starts, names, mask=pa.array(~filled.any(axis=1)))
