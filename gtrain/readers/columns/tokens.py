"""Cells cut into tokens: a category, the items of a list, or the words of a text.

Tokens take many times the bytes of their cells, so cut a chunk of a column at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from gtrain.arrays import Array
from gtrain.graph.ids import IndexedIds
from gtrain.memory import arrow, spill
from gtrain.readers.columns.column import TEXT, Column, tidy, title_of, to_array

_UNSPACED = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"  # scripts written without spaces
_SORTING = 32  # bytes for each token of a vocabulary


class Tokens(NamedTuple):
    """The tokens of a column's cells, flattened."""

    texts: Any  # Arrow text
    cells: Array  # the cell that each token came from

    def filled(self) -> "Tokens":
        texts = tidy(self.texts)
        return Tokens(texts.drop_null(), self.cells[to_array(texts.is_valid())])

    def counts(self, codes: Array, shape: tuple[int, int]) -> Any:
        """Return how often each cell has each code. Tokens whose code is -1 are left out."""
        known = codes >= 0
        return scipy.sparse.csr_array(
            (np.ones(known.sum(), np.float32), (self.cells[known], codes[known])), shape
        )


def commonest(
    column: Column, cut: Callable[[Column], Tokens], least: int, most: int
) -> tuple[list[str], Array]:
    """Return tokens that at least `least` cells have, and how many do, whatever the cells' order."""
    names = IndexedIds()
    spread = np.zeros(0, np.int64)
    for chunk in column.chunks():
        found = cut(chunk)
        counts = found.counts(names.add(found.texts), (len(chunk), len(names)))
        np.add.at(spread := spill.grown(spread, len(names)), counts.indices, 1)
    arrow.check_reader_room(_SORTING * len(names), f"{column.source}: the vocabulary of {column.name!r}")
    table = pa.table({"name": names.arrow, "cells": spread[: len(names)]})
    order = to_array(pc.sort_indices(table, [("cells", "descending"), ("name", "ascending")])[:most])
    order = order[spread[order] >= least]
    return names.arrow.take(order).to_pylist(), spread[order]


def categories(column: Column) -> Tokens:
    """Return each cell as one token. 7.0 is 7, as pandas writes whole numbers so in a column with gaps."""
    texts = pc.replace_substring_regex(_folded(column.text()), r"^(-?\d+)\.0$", r"\1")
    return Tokens(texts, np.arange(len(column))).filled()


def separator_of(column: Column) -> str:
    """Return what most likely stands between the items of lists that are written as text."""
    if column.is_list:
        return ","
    if title_of(column.name).is_array:
        return ";"
    texts = column.text()
    counts = {mark: pc.sum(pc.match_substring(texts, mark)).as_py() or 0 for mark in "|;,"}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] else " "


def items(column: Column, separator: str) -> Tokens:
    """Return the items of real lists, or of text such as `a|b` and `["a", "b"]`, as they are written."""
    if column.is_list:
        found = flat(column.values)
        return Tokens(Column("", tidy(found.texts), "", found.cells).text(), found.cells).filled()
    bare = pc.replace_substring_regex(column.text(), r"(?s)^[\[{(](.*)[\]})]$", r"\1")
    found = flat(pc.utf8_split_whitespace(bare) if separator == " " else pc.split_pattern(bare, separator))
    return Tokens(pc.utf8_trim(found.texts, " \t\n'\""), found.cells).filled()


def folded_items(column: Column, separator: str) -> Tokens:
    found = items(column, separator)
    return Tokens(_folded(found.texts), found.cells)


def words(column: Column) -> Tokens:
    text = pc.replace_substring_regex(_folded(column.text()), r"[^\pL\pN\pM ]+", " ")
    if not pc.all(pc.string_is_ascii(text)).as_py():
        text = pc.replace_substring_regex(text, _UNSPACED, r" \1 ")
    return flat(pc.ascii_split_whitespace(text)).filled()


def flat(lists: Any) -> Tokens:
    lengths = to_array(pc.list_value_length(lists).fill_null(0))
    return Tokens(lists.flatten(), np.repeat(np.arange(len(lists), dtype=np.int32), lengths))


def _folded(texts: Any) -> Any:
    return pc.utf8_lower(pc.utf8_normalize(texts, "NFKC")).cast(TEXT)
