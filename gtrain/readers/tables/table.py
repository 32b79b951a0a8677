"""A user's table, or a run of its rows, whatever it was read from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from gtrain import memory
from gtrain.errors import InputError
from gtrain.graph.runs import Joiner, taken
from gtrain.graph.shelf import need
from gtrain.kernels.jit import Array
from gtrain.readers.columns.column import Column, loose, some, tidy, to_array

MOST_COLUMNS = 100_000
_WORK_A_ROW = 96  # bytes of numbers that labels, a split or one column's encoder hold at once

ID = ("id", "node_id", "nodeid", "node", "_id", ":id", "entity", "uri", "iri")
LABEL = ("label", "labels", "class", "target")
SPLIT = ("split",)
SRC = ("src", "source", "from", "subject", "head", "source_id", "src_id", "from_id", "start_id", ":start_id")
DST = (
    "dst",
    "target",
    "to",
    "object",
    "tail",
    "target_id",
    "dst_id",
    "to_id",
    "end_id",
    ":end_id",
    "dest",
    "destination",
)
RELATION = ("relation", "predicate", "rel", "edge_type", "relation_type", "type", ":type")
WEIGHT = ("weight", "edge_weight")


@dataclass(frozen=True, eq=False)
class Table:
    source: str
    columns: dict[str, Any]  # Arrow arrays
    rows: Array  # each row's number in the source
    has_header: bool = True  # without one, columns are named 1, 2, 3, ...
    separator: str = ""

    @classmethod
    def of(
        cls, source: str, names: Sequence[str], arrays: Iterable[Any], rows: Array, **more: Any
    ) -> "Table":
        """Return a table with trimmed names and cells, and without empty rows."""
        names = [name.strip() or str(number) for number, name in enumerate(names, 1)]
        if len(names) > MOST_COLUMNS:
            raise InputError(f"{source} has {len(names):,} columns; gtrain takes at most {MOST_COLUMNS:,}.")
        if len(set(names)) < len(names):
            twice = next(name for number, name in enumerate(names) if name in names[:number])
            raise InputError(f"{source} has two columns named {twice!r}. Rename one.")
        table = cls(source, dict(zip(names, map(tidy, arrays), strict=True)), rows, **more)
        if names and all(values.null_count for values in table.columns.values()):
            return table.keep(np.any([to_array(v.is_valid()) for v in table.columns.values()], axis=0))
        return table

    @classmethod
    def joined(cls, parts: Iterable["Table"]) -> "Table":
        """Take at least one part."""
        joiner = Joiner()
        for part in parts:
            joiner.add([pa.array(part.rows), *part.columns.values()])
        rows, *arrays = joiner.columns()
        return part.with_cells(to_array(rows), arrays)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Column:
        return Column(name, self.columns[name], self.source, self.rows, self.separator)

    def keep(self, mask: Array) -> "Table":
        return self.with_cells(self.rows[mask], [values.filter(mask) for values in self.columns.values()])

    def cut(self, run: slice) -> "Table":
        return self.with_cells(self.rows[run], [values[run] for values in self.columns.values()])

    def take(self, cells: Array) -> "Table":
        """Return these rows, and an empty one for each -1."""
        if np.array_equal(cells, np.arange(len(self))):
            return self
        rows, *arrays = taken([pa.array(self.rows), *self.columns.values()], cells)
        return self.with_cells(to_array(rows.fill_null(0)), arrays)

    def only(self, names: Iterable[str]) -> "Table":
        return replace(self, columns={name: self.columns[name] for name in names})

    def with_cells(self, rows: Array, arrays: Sequence[Any]) -> "Table":
        return replace(self, rows=rows, columns=dict(zip(self.columns, arrays, strict=True)))

    def by_name(self) -> dict[str, Column]:
        return {name: self[name] for name in self.columns}

    def find(self, *names: str) -> str | None:
        """Return the column that has the first of these names, whatever its letter case and spaces."""
        return find_name(self.columns, *names)

    def need(self, name: str, key: str) -> str:
        if (found := self.find(name)) is None:
            raise InputError(f"{self.source} has no column {name!r}, which {key} names. {self.describe()}")
        return found

    def describe(self) -> str:
        if self.has_header:
            return f"Its columns are {some(self.columns, 20)}."
        return f"It was read as having no header (see data.header), with columns 1 to {len(self.columns)}."


def check_room(rows: int, what: str) -> None:
    """Cells may go to disk, but the numbers that are worked out for each row do not."""
    need(_WORK_A_ROW * rows + min(_WORK_A_ROW * rows, memory.WORK), what)


def find_name(among: Iterable[str], *names: str) -> str | None:
    exact = list(among)
    loosely = {loose(name): name for name in reversed(exact)}
    return next((n if n in exact else loosely[loose(n)] for n in names if loose(n) in loosely), None)
