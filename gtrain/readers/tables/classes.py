"""Cells that name classes, as labels."""

import logging
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gtrain.errors import InputError
from gtrain.graph.ids import Ids, IndexedIds
from gtrain.graph.labels import check_classes
from gtrain.graph.runs import even_runs, runs
from gtrain.graph.shelf import Shelf, zeros
from gtrain.kernels.jit import Array
from gtrain.readers.columns import tokens
from gtrain.readers.columns.column import Column, composed, lookalikes, quoted, some
from gtrain.readers.columns.numbers import is_missing
from gtrain.readers.config import DataConfig

log = logging.getLogger("gtrain")

MOST_LABEL_CELLS = 4_000_000_000
_WHOLE = re.compile(r"(-?\d{1,18})(?:[.,]0+)?", re.ASCII)
_NOT_KNOWN = ("-1", "unknown", "unlabelled", "unlabeled")
_ENOUGH = 8, 50  # labelled nodes from which all, or most, being different is no accident


class Labelled(NamedTuple):
    nodes: Array  # of each cell; -1 where its row is dropped
    column: Column


def to_labels(found: Sequence[Labelled], ids: Ids, config: DataConfig) -> tuple[Array, list[str]]:
    several = bool(config.label_separator) or any(column.is_list for _, column in found)
    parts = list(_parts(found, texts := IndexedIds(), config.label_separator))
    first = found[0].column
    where = f"{first.source}: the column {first.name!r}"
    check_classes(len(texts), f"{where} has")
    classes, numbers = _classes(list(texts), config.unlabelled or [])
    if several and len(ids) * len(classes) > MOST_LABEL_CELLS:
        raise InputError(
            f"{where} has {len(classes):,} classes for {len(ids):,} nodes; with several labels a node, their "
            f"product may be at most {MOST_LABEL_CELLS:,}. Keep the common classes."
        )
    labels = zeros((len(ids), max(1, len(classes))), np.int8) if several else np.empty(len(ids), np.int64)
    labels.fill(-1)
    for nodes, column, cells, codes in parts:
        keep = (numbers[codes] >= 0) & (nodes[cells] >= 0)
        cells, new = cells[keep], numbers[codes[keep]]
        if several:
            known = nodes[column.filled & (nodes >= 0)] if column.is_list else nodes[cells]
            for run in even_runs(len(known), labels.shape[1]):
                labels[known[run]] = np.maximum(labels[known[run]], 0)
            labels[nodes[cells], new] = 1
            continue
        if (clash := assign(labels, nodes[cells], new)) is not None:
            node = nodes[cells[clash]]
            raise column.fail(
                cells[clash],
                f"is not the only label of {quoted(ids[node])}, "
                f"which also has {quoted(classes[labels[node]])}."
                " Keep one or, for several labels a node, set data.label_separator.",
            )
    if config.for_training:
        _check(labels, classes, where, config)
    return labels if classes else np.full(len(ids), -1), classes


def assign(values: Array, nodes: Array, new: Array) -> int | None:
    """Give each node that has -1 its first new value. Return the first entry that says otherwise."""
    free = np.flatnonzero(values[nodes] < 0)[::-1]
    values[nodes[free]] = new[free]
    return next(map(int, np.flatnonzero(values[nodes] != new)), None)


def _parts(
    found: Sequence[Labelled], texts: IndexedIds, separator: str | None
) -> Iterator[tuple[Array, Column, Array, Array]]:
    """Yield runs of nodes and their column, with each label's cell and its place in `texts`, which grow."""
    shelf = Shelf()
    for nodes, column in found:
        for run in runs(column.values):
            names, cells = _names(part := column.cut(run), separator)
            yield nodes[run], part, shelf.put(cells.astype(np.int32)), shelf.put(texts.add(composed(names)))


def _names(column: Column, separator: str | None) -> tokens.Tokens:
    if separator or column.is_list:
        return tokens.items(column, separator or ",")
    return tokens.Tokens(column.text(), np.arange(len(column))).filled()


def _classes(texts: list[str], unlabelled: list[str]) -> tuple[list[str], Array]:
    """Whole numbers lose the `.0` that a column with gaps gives them, and go in numeric order."""
    kept = [text for text in texts if text not in unlabelled]
    if all(_WHOLE.fullmatch(text) or is_missing(text) for text in kept) and any(map(_WHOLE.fullmatch, kept)):
        kept = [text for text in kept if not is_missing(text)]  # among numbers, NA is no name
    wholes = [_WHOLE.fullmatch(text) for text in kept]
    numeric = all(wholes)
    names = {text: whole[1] if whole and numeric else text for text, whole in zip(kept, wholes, strict=True)}
    classes = sorted(
        set(names.values()) - set(unlabelled), key=lambda name: (int(name) if numeric else 0, name)
    )
    numbers = {name: number for number, name in enumerate(classes)}
    return classes, np.array([numbers.get(names.get(text, ""), -1) for text in texts], np.int64)


def _check(labels: Array, classes: list[str], where: str, config: DataConfig) -> None:
    count = np.count_nonzero(labels >= 0) if labels.ndim == 1 else 0
    if not classes and config.needs_labels:
        raise InputError(f"{where} is empty. Fill it for some nodes, or name another with --label.")
    if len(classes) == 1 and labels.ndim == 1:
        raise InputError(f"{where} has only one class, {quoted(classes[0])}. Label some nodes of another.")
    if len(classes) == count >= _ENOUGH[0] or (count >= _ENOUGH[1] and len(classes) > 0.8 * count):
        raise InputError(
            f"{where} has {len(classes):,} different values in {count:,} rows, such as {some(classes[:2])}: "
            "an id or a measurement. Name a column of classes with --label."
        )
    for name in classes:
        if len(classes) > 2 and (is_missing(name) or name.casefold() in _NOT_KNOWN):
            log.warning(
                f'{where} has {name!r}, which counts as a class. If it means "not known", '
                f"set {shlex.quote(f'data.unlabelled={name}')}."
            )
    if alike := lookalikes(classes):
        log.warning(f"{where} has both {alike[0]!a} and {alike[1]!a}, which count as two classes.")
    if labels.ndim == 1 and (mark := _separator(classes)):
        log.warning(
            f'{where} seems to hold several labels in a cell. If so, set data.label_separator="{mark}".'
        )


def _separator(classes: list[str]) -> str | None:
    """Return a mark that joins classes into others. A name may hold a comma, so that takes more proof."""
    known = set(classes)
    for mark, least in {"|": 1, ";": 1, ",": 2}.items():
        for name in classes[:1000]:
            if mark in name and len(known.intersection(map(str.strip, name.split(mark)))) >= least:
                return mark
    return None
