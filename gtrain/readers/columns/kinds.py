"""What kind of feature a column holds, judged from its name and its values."""

import logging
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtrain.graph.ids import IndexedIds
from gtrain.readers.columns import tokens
from gtrain.readers.columns.column import Column, distinct, in_words, quoted
from gtrain.readers.columns.dates import is_date, is_temporal
from gtrain.readers.columns.numbers import has_fractions, is_missing, is_number, unit_of

log = logging.getLogger("gtrain")

# Why a column is left out. These stand where a kind would.
EMPTY, CONSTANT, IDENTIFIER = "empty", "constant", "like an identifier"
_KEY_NAME = re.compile(r"(^|_)(id|uuid|guid|key|index|idx|url|uri)$|^unnamed:")
_CODE_NAME = re.compile(r"(^|_)(zip(_?code)?|post(al)?_?code|(tele)?phone|tel|fax)(_(no|nr|number))?\.?$")
_SAMPLE = 1000  # different values that are parsed to judge a column
_ENOUGH = 20  # cells, below which distinct values say nothing
_MOSTLY = 0.9


def infer_kind(column: Column) -> str:
    column = column.take(np.flatnonzero(column.filled))
    if not len(column):
        return EMPTY
    if column.is_list:
        return _list_kind(column)
    values = column.values if pa.types.is_floating(column.values.type) else column.text()
    if pc.all(pc.equal(values, values[0])).as_py():
        return CONSTANT
    if is_temporal(column):
        return "date"
    is_code = _KEY_NAME.search(name := in_words(column.name)) or _CODE_NAME.search(name)
    if not is_code and has_fractions(values):
        return "number"
    values, _ = distinct(column.text())
    unique = len(values) > _MOSTLY * len(column)
    if is_code:
        return IDENTIFIER if unique else "category"
    # In order, so that the order of rows plays no part.
    chosen = values.take(pc.sort_indices(values)[:: 1 + len(values) // _SAMPLE])
    sample = [text for text in chosen.to_pylist() if not is_missing(text)]
    if not sample:
        return EMPTY
    if _share(sample, is_date) >= _MOSTLY:
        return "date"
    return _number_kind(column, sample, unique) or _text_kind(column, sample, len(values))


def _share(sample: list[str], test: Callable[[str], object]) -> float:
    return sum(bool(test(text)) for text in sample) / len(sample)


def _number_kind(column: Column, sample: list[str], unique: bool) -> str | None:
    share = _share(sample, is_number)
    if share < _MOSTLY or len({unit_of(text) for text in sample}) > 3:
        if 0.5 <= share < _MOSTLY and _share(sample, re.compile("[,;|]").search) < 0.5:
            other = next(text for text in sample if not is_number(text))
            log.warning(
                f"{column.source}: {column.name!r} is not read as numbers, as it holds {quoted(other)}."
            )
        return None
    if all(text.isascii() and text.isdigit() for text in sample):
        padded = any(len(text) > 1 and text[0] == "0" for text in sample)  # postcodes and the like
        if unique and len(column) >= _ENOUGH and (padded or _are_serial(column, sample)):
            return IDENTIFIER
        if padded:
            return "category"
    elif _share(sample, re.compile(r"\d+(,\d+)*").fullmatch) == 1 and any(map(_is_surely_list, sample)):
        return None
    return "number"


def _is_surely_list(text: str) -> bool:
    return text.count(",") > 1 and not is_number(text)


def _are_serial(column: Column, sample: list[str]) -> bool:
    """Whether whole numbers run on with hardly a gap, or are too long to be measurements."""
    if min(map(len, sample)) > 14:
        return True
    numbers = [int(text) for text in sample if len(text) <= 14]
    return min(numbers) < len(column) / 2 and max(numbers) - min(numbers) < len(column)


def _text_kind(column: Column, sample: list[str], different: int) -> str:
    if _share(sample, lambda text: text[0] + text[-1] in ("[]", "{}")) >= _MOSTLY:
        return _list_kind(column)
    separator = tokens.separator_of(column)
    separated = separator != " " and _share(sample, lambda text: separator in text) > 0.2
    if separated and _has_items(column, separator, different):
        return "list"
    spaces = np.mean([text.count(" ") for text in sample])
    if different <= len(column) / 2 and (spaces < 2 or different <= _ENOUGH):
        return "category"
    if _share(sample, lambda text: " " in text or not text.isascii()) > 1 - _MOSTLY:
        return "text"
    return IDENTIFIER if different > _MOSTLY * len(column) and len(column) >= _ENOUGH else "category"


def _has_items(column: Column, separator: str, different: int) -> bool:
    """Whether the parts are short and, but for a mark that prose lacks, fewer than the different cells."""
    names, count, spaces = IndexedIds(), 0, 0
    for run in column.runs():
        found = tokens.items(run, separator).texts
        count, spaces = count + len(found), spaces + (pc.sum(pc.count_substring(found, " ")).as_py() or 0)
        if separator != "|":
            names.add(found)
            if len(names) > different:
                return False
    return spaces < count


def _list_kind(column: Column) -> str:
    """Numbers in lists of one length are a vector, unless they could all be indices."""
    column = column.take(np.arange(min(len(column), _SAMPLE)))
    separator = tokens.separator_of(column)
    found = (tokens.items(run, separator) for run in column.runs())
    try:
        parts = [(np.bincount(cells), texts.cast(pa.float64()).to_numpy()) for texts, cells in found]
    except pa.ArrowInvalid:
        return "list"
    lengths, numbers = map(np.concatenate, zip(*parts, strict=True))
    if len(np.unique(lengths[lengths > 0])) != 1:
        return "list"
    numbers = numbers.reshape(-1, lengths.max())
    indices = (
        (numbers >= 0).all() and (numbers == np.floor(numbers)).all() and np.diff(np.sort(numbers)).all()
    )
    return "list" if indices else "vector"
