"""A table of labels that spreads a row's labels over several columns."""

import logging
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtrain.graph.runs import even_runs, joined
from gtrain.kernels.jit import Array
from gtrain.readers.columns.column import TEXT, Column, loose, some, to_array
from gtrain.readers.tables.readings import LabelForm, Reading
from gtrain.readers.tables.table import Table

log = logging.getLogger("gtrain")

_NUMBERED = re.compile(r"(label|class|target)s?[_.]?\d*")
_YES = pa.array(["1", "1.0", "true", "yes", "y", "x"], TEXT)
_NO = pa.array(["0", "0.0", "false", "no", "n"], TEXT)


def joined_labels(table: Table, reading: Reading) -> tuple[Column, list[str]] | None:
    """Return the labels as one column, and the columns that they came from. `table` has no ids or split.

    Either the cells name classes (`label_1`, `label_2`), or each column is a class with cells of 0 and 1.
    """
    numbered = [name for name in table.columns if _NUMBERED.fullmatch(loose(name))]
    if reading.labels is None and len(table.columns) > 1:
        reading.labels = _form(table, numbered)
    if reading.labels is None or not table.columns or any(c.is_list for c in table.by_name().values()):
        return None
    if reading.labels == "cells" and numbered:
        table = table.only(numbered)
    parts = (table.cut(run) for run in even_runs(len(table), 16 * len(table.columns)))
    (values,) = joined([_labels(part, reading.labels)] for part in parts)
    names = list(table.columns)
    how = "one label a node" if reading.labels == "one-hot" else "several labels a node"
    log.info(f"{table.source}: the columns {some(names)} give {how}. --label names a single one.")
    return replace(table[names[0]], values=values), names


def _form(table: Table, numbered: list[str]) -> LabelForm | None:
    if all(_are_marks(column).all() for column in table.by_name().values()):
        ticks = sum(_among(column, _YES).astype(np.int32) for column in table.by_name().values())
        return "marks" if np.max(ticks) > 1 else "one-hot"
    if table.has_header:
        return "cells" if len(numbered) > 1 else None
    # Without names, a further column may as well hold a split or a confidence.
    first, *others = (pc.unique(column.text().drop_null()) for column in table.by_name().values())
    shared = (to_array(pc.is_in(values, first)) for values in others)
    return "cells" if all(2 * known.sum() >= len(known) for known in shared) else None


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
