"""Cells that hold several numbers: `0.1,0.2`, `[1 0 0]`, `[np.float64(0.1), ...]`, or real lists."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtrain.arrays import Array
from gtrain.readers.columns import tokens
from gtrain.readers.columns.column import TEXT, Column, tidy, to_array
from gtrain.readers.columns.numbers import GAPS

# What other programs print, and what it becomes.
_REWRITES = {
    r"[\w.+-]*(\.\.\.|…)$": "...",  # pandas cuts a cell anywhere
    r"^<\[|\]>$|^((Float|U?Int)\d+|Any|Real|Bool|Union\{.*\}|ARRAY)\[": "",  # Gephi, Julia and SQL
    r",\s*(dtype|device|grad_fn|requires_grad|shape)=(\([^)]*\)|[^,)]*)|[A-Za-z][\w.]*\(|[\[\]{}()'\"]": "",
    r"(\.\d+)f(-?\d)": r"\1e\2",  # Julia's 1.0f-5
    r"missing|NA_real_": "NA",
}
_NUMBER = (
    r"(?i)^([+-]?((0|[1-9]\d*)([.,]\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?inf|nan?|#?n/a|<na>|null|none|\.\.\.|…)$"
)
# Spark's size, indices and values.
SPARSE = re.compile(r"^\((\d{1,10}), ?\[([\d, ]*)\], ?\[([^\]]*)\]\)$|^SparseVector\((\d{1,10}), \{(.*)\}\)$")
_WIDEST_SPARSE = 5000
_SPACED_COMMAS = re.compile(r"\d,\d+\s+-?\d")  # 0,1 0,2
_FLAGS = pa.array(["false", "true", "False", "True", "FALSE", "TRUE", "np.False_", "np.True_"], TEXT)
_MOSTLY = 0.9


def separator_of(column: Column) -> str:
    mark = tokens.separator_of(column)
    if mark == "," and not column.is_list:
        cells = column.first_filled(20).text().to_pylist()
        return " " if any(map(_SPACED_COMMAS.search, cells)) else mark
    return mark


def items(column: Column, separator: str) -> tokens.Tokens:
    """Return the numbers as written. A cell such as `NA` has none, and true and false are 1 and 0."""
    values, cells = _items(column, separator)
    if pa.types.is_boolean(values.type):
        values = values.cast(pa.int8())
    elif values.type == TEXT and (flags := pc.index_in(values, _FLAGS)).null_count < len(values):
        values = pc.coalesce(pc.bit_wise_and(flags, 1).cast(TEXT), values)
    return tokens.Tokens(values, cells)


def _items(column: Column, separator: str) -> tokens.Tokens:
    if column.is_list:
        found = tokens.flat(column.values)
        while pa.types.is_list(found.texts.type) or pa.types.is_large_list(found.texts.type):
            inner = tokens.flat(found.texts)
            found = tokens.Tokens(inner.texts, found.cells[inner.cells])
        return tokens.Tokens(tidy(found.texts), found.cells)
    texts = column.text()
    if pc.any(pc.match_substring_regex(texts, SPARSE.pattern)).as_py():
        texts = pa.array([_dense(column, cell, text) for cell, text in enumerate(texts.to_pylist())], TEXT)
    texts = pc.if_else(pc.is_in(pc.utf8_lower(texts), GAPS), pa.scalar(None, TEXT), texts)
    for pattern, replacement in _REWRITES.items():
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    if separator in "|;":
        return tokens.flat(pc.split_pattern(texts, separator)).filled()
    texts = pc.replace_substring(texts, "," if separator == "," else ", ", " ")
    return tokens.flat(pc.utf8_split_whitespace(texts)).filled()


def _dense(column: Column, cell: int, text: str | None) -> str | None:
    """Write out a sparse vector with its zeros. Leave any other cell alone."""
    if not (found := SPARSE.match(text or "")):
        return text
    size, words = int(found[1] or found[4]), re.findall(r"[^\s,:]+", found[5] or "")
    places, values = words[::2], words[1::2]
    if found[1]:
        places, values = (part.replace(",", " ").split() for part in found.group(2, 3))
    if size > _WIDEST_SPARSE:
        raise column.fail(
            cell, f"has over {_WIDEST_SPARSE:,} numbers. Use Parquet, or set {column.set_kind('list')}."
        )
    row = dict.fromkeys(map(str, range(size)), "0") | dict(zip(places, values, strict=False))
    if len(row) > size or len(places) != len(values):
        raise column.fail(cell, "is a sparse vector whose size, indices and values disagree. Correct it.")
    return ", ".join(row.values())


def usual_length(lengths: Array) -> int:
    """Return the commonest length of the cells that are not empty; of two, the longer."""
    counts = np.bincount(lengths[lengths > 0], minlength=1)
    return len(counts) - 1 - int(counts[::-1].argmax())


def judge(sample: Column) -> str | None:
    """Tell vectors from lists as `shape_of` does. Return None if the cells do not hold numbers."""
    separator = separator_of(sample)
    lengths = []
    numbers = []
    clean = 0
    for chunk in sample.chunks():
        values, cells = items(chunk, separator)
        texts = Column("", values, "", cells).text()
        fitting = to_array(pc.match_substring_regex(texts, _NUMBER).fill_null(True))
        clean += len(chunk) - len(np.unique(cells[~fitting]))
        plain = pc.replace_substring(texts, ",", ".")
        plain = pc.if_else(pc.and_(fitting, pc.match_substring_regex(plain, r"\d")), plain, None)
        lengths.append(np.bincount(cells, minlength=len(chunk)))
        numbers.append(to_array(plain.cast(pa.float64())))
    if clean < _MOSTLY * len(sample):
        return None
    return shape_of(np.concatenate(lengths), np.concatenate(numbers))


def shape_of(lengths: Array, numbers: Array) -> str:
    """Tell vectors from lists of indices: "vector", "list", or "either" where the values cannot tell.

    Vectors of which some are too short are still vectors, so that those rows are refused. Fractions of
    uneven count that often recur may be codes or sizes, and are "uneven".
    """
    if not (length := usual_length(lengths)):
        return "list"
    even = np.mean(lengths[lengths > 0] == length)
    if ((numbers < 0) | (numbers != np.floor(numbers))).any():
        if even == 1 or (even > 0.5 and length > 1):
            return "vector"
        if not len(fractions := numbers[numbers > np.floor(numbers)]):
            return "list"
        return "vector" if len(np.unique(fractions)) > len(numbers) / 2 else "uneven"
    rows = numbers[np.repeat(lengths == length, lengths)].reshape(-1, length)
    repeating = np.mean((np.diff(np.sort(rows)) == 0).any(axis=1))
    if repeating > 0.5 and even > 0.5:
        return "vector"
    if even < _MOSTLY or length == 1:
        return "list"
    return "vector" if repeating else "either"
