"""Users' ids as node numbers, and what becomes of an id that no node table lists."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtrain.errors import InputError
from gtrain.graph.build import check_nodes
from gtrain.graph.ids import Ids, IndexedIds
from gtrain.graph.runs import runs
from gtrain.kernels.jit import Array
from gtrain.readers.columns.column import Column, distinct, quoted
from gtrain.readers.tables.table import Table, check_room

log = logging.getLogger("gtrain")


class Numbering:
    """The nodes of one type: first those of its table, in that order, and then those found elsewhere."""

    def __init__(self, listed: Column | None, unknown_ids: str | None) -> None:
        self.source = None if listed is None else listed.source
        self.column = None if listed is None else listed.name
        self.policy = "add" if listed is None else unknown_ids or "error"
        self.ids = IndexedIds() if listed is None else unique_ids(listed)
        self.listed = len(self.ids)
        self._strays = Counter[str]()  # by file: ids added, or cells dropped

    def __len__(self) -> int:
        return len(self.ids)

    def number(self, column: Column, *, may_add: bool = True) -> Array:
        """Return each cell's node, or -1 where its row is to be dropped."""
        return np.concatenate([self._number(run, may_add) for run in column.runs()])

    def _number(self, column: Column, may_add: bool) -> Array:
        texts = column.ids()
        numbers = self.ids.match(texts) if self.listed else self.ids.find(texts)
        if not len(strays := np.flatnonzero(numbers < 0)):
            return numbers
        if self.policy == "error":
            raise self._unknown(column, int(strays[0]), texts[int(strays[0])].as_py())
        if self.policy == "drop" or not may_add:
            self._strays[
                f"{column.source}: {{:,}} cells name an unknown id, and their rows are dropped."
            ] += len(strays)
            return numbers
        before = len(self)
        numbers[strays] = self.ids.add(texts.take(strays))
        check_nodes(len(self))
        if self.source:
            added = f"{column.source}: {{:,}} unknown ids are added as nodes with empty cells."
            self._strays[added] += len(self) - before
        return numbers

    def sort_added(self) -> Array:
        """Order the added nodes by id, so that the order of edges plays no part. Return their new numbers."""
        check_room(len(self), f"Numbering {len(self):,} nodes")
        self._warn_of_twins(added := self.ids.arrow[self.listed :])
        keys = pa.table({"length": pc.binary_length(added), "id": added})
        order = pc.sort_indices(keys, [("length", "ascending"), ("id", "ascending")]).to_numpy()
        order = np.concatenate([np.arange(self.listed), self.listed + order.astype(np.int64)])
        numbers = np.empty(len(order), np.int32)
        numbers[order] = np.arange(len(order))
        self.ids = self.ids.take(order).indexed()
        return numbers

    def _warn_of_twins(self, added: pa.Array) -> None:
        parts = (added[run].filter(pc.ends_with(added[run], ".0")) for run in runs(added))
        last = max(self.ids.find(pc.utf8_slice_codeunits(part, 0, -2)).max(initial=-1) for part in parts)
        if last >= 0:
            twin = self.ids[last]
            log.warning(
                f"The edges name both {quoted(twin)} and {quoted(twin + '.0')}, which count as two nodes."
            )

    def report(self) -> None:
        for message, count in self._strays.items():
            log.warning(message.replace("{:,}", f"{count:,}"))

    def _unknown(self, column: Column, cell: int, text: str) -> InputError:
        near = self.ids.bare().find(Ids.of([text]).bare())[0]
        hint = f" (which has {quoted(self.ids[near])})" if near >= 0 else ""
        return column.fail(
            cell,
            f"is not in the column {self.column!r} of {self.source}{hint}. Correct it, "
            "or set data.unknown_ids to add or drop.",
        )


def unique_ids(column: Column) -> IndexedIds:
    ids = IndexedIds(column.ids())
    first = ids.find(ids)
    if len(again := np.flatnonzero(first != np.arange(len(ids)))):
        raise column.fail(
            again[0], f"is the id of row {column.rows[first[again[0]]]} too. Give each node one row."
        )
    return ids


def id_share(column: Column, ids: Ids) -> float:
    """Return how many of a column's first filled cells hold one of these ids, as a share."""
    sample = column.first_filled(1000).text()
    return float((ids.match(sample) >= 0).mean()) if len(sample) else 0.0


def id_column(table: Table, names: Sequence[str], ids: Ids) -> str:
    """Return the column of one of these names if it holds any of the ids, or else the one with most."""
    named = table.find(*names)
    if named and id_share(table[named], ids) > 0:
        return named
    shares = {name: id_share(table[name], ids) for name in list(table.columns)[:20]}
    # Labels may be nodes too, as in a knowledge graph, but then they repeat.
    best = max(shares, key=lambda name: shares[name] * len(distinct(table[name].text())[0]))
    return best if shares[best] else named or best
