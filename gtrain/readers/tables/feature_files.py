"""Features from a file of their own: a matrix, a JSON map from id to indices, or a table with ids."""

import logging
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import scipy.sparse

from gtrain.arrays import Array
from gtrain.errors import InputError
from gtrain.graph.build.arrays import check_width, to_numpy, to_scipy
from gtrain.graph.ids import Ids
from gtrain.graph.mapped import open_npy
from gtrain.memory.spill import SpillArena
from gtrain.readers.columns.column import TEXT, Column, is_unique, quoted, some
from gtrain.readers.columns.matrices import rows_of, side_by_side
from gtrain.readers.columns.numbers import plain_columns, read_marked
from gtrain.readers.columns.vectors import shape_of, usual_length
from gtrain.readers.config import DataConfig
from gtrain.readers.files import suffix
from gtrain.readers.layouts.npz import read_sparse
from gtrain.readers.tables.formats import is_frame, read_table
from gtrain.readers.tables.header import Expected
from gtrain.readers.tables.layout import NodeTable
from gtrain.readers.tables.numbering import Numbering, id_share, is_index, unique_ids
from gtrain.readers.tables.readings import Reading
from gtrain.readers.tables.records import read_whole_json
from gtrain.readers.tables.table import ID, LABEL, SPLIT, Table

log = logging.getLogger("gtrain")


class FoundFeatures(NamedTuple):
    """A feature file's content: columns to encode, or a ready matrix."""

    columns: dict[str, Column]
    matrix: Any = None
    indexed: bool = False


def read_feature_file(
    source: Any, nodes: Numbering, spec: NodeTable, config: DataConfig, reading: Reading
) -> FoundFeatures:
    if not isinstance(source, Path) and not is_frame(source):
        return FoundFeatures({}, _by_position(source, "The feature matrix", nodes))
    kind = suffix(source) if isinstance(source, Path) else ""
    if kind in (".npy", ".npz"):
        return FoundFeatures(
            {}, _by_position((open_npy if kind == ".npy" else read_sparse)(source), str(source), nodes)
        )
    if kind == ".json" and isinstance(lists := read_whole_json(source), dict):
        return _from_map(lists, str(source), nodes, reading, config)
    names = [[spec.id] if spec.id else ID]
    expected = Expected("features", names, [nodes.ids], config.header, config.encoding, reading.header)
    table = read_table(source, expected)
    first = table[next(iter(table.columns))]
    key = table.find(*filter(None, [reading.columns.get("id")]), *names[0], *ID)
    was_matrix = len(reading.decimals) == len(table.columns)
    if key is None and not was_matrix and id_share(first, nodes.ids) > 0.9 and is_unique(first):
        key = first.name
    reading.header = table.first_names()
    if config.for_training and table.has_header and key != first.name and is_index(first):
        log.info(f"{table.source}: not used, as row numbers: {first.name!r}.")
        table = table.only(list(table.columns)[1:])
    if key is None:
        if table.has_header:
            titles = list(table.columns)
            table = table.only(titles[n] for n in reading.feature_order(titles, table.source))
        return FoundFeatures(
            {}, _by_position(read_matrix(table, config.decimal, reading), table.source, nodes)
        )
    reading.columns["id"] = key
    others = [table.find(*([spec.label] if spec.label else LABEL)), table.find(*SPLIT)]
    spent = [key, *filter(None, others)]
    spent += [twin for twin, name in table.twins.items() if name in spent]
    if spent[1:]:
        log.info(f"{table.source}: not used, as no id, label or split is a feature: {some(spent[1:])}.")
    kept = table.only(name for name in table.columns if name not in spent)
    return FoundFeatures(kept.take(_cells_of(table[key], nodes)).by_name())


def read_matrix(table: Table, decimal: str | None, reading: Reading | None = None) -> Array:
    reading = reading or Reading()
    arena = SpillArena()
    columns = []
    marks = []
    given = list(table.by_name().values())
    trained_marks = chain(reading.decimals, repeat(None))
    for column, plain, trained in zip(given, plain_columns(given, decimal), trained_marks, strict=False):
        if plain is None or trained == "comma":
            numbers, mark = read_marked(column, decimal, set(), "Correct it.", trained)
        else:
            numbers, mark = plain
        columns.append(arena.put(numbers.astype(np.float32)[:, None]))
        marks.append(mark)
    reading.decimals = marks
    return side_by_side(columns, sparse=False)


def _cells_of(ids: Column, nodes: Numbering) -> Array:
    """Return each node's cell in this column, or -1."""
    unique_ids(ids)
    numbers, cells = nodes.number(ids, may_add=False), np.full(len(nodes), -1)
    cells[numbers[numbers >= 0]] = np.flatnonzero(numbers >= 0)
    if (cells < 0).all():
        raise InputError(f"{ids.source} has features for none of the nodes. Are its ids those of the edges?")
    if absent := np.count_nonzero(cells < 0):
        log.warning(
            f"{ids.source} has no features for {absent:,} nodes, "
            f"such as {quoted(nodes.ids[int(cells.argmin())])}."
        )
    return cells


def _from_map(
    lists: dict[str, Any], source: str, nodes: Numbering, reading: Reading, config: DataConfig
) -> FoundFeatures:
    keys = Column("id", pa.array([key.strip() for key in lists], TEXT), source, np.arange(len(lists)) + 1)
    for cell, values in enumerate(lists.values()):
        if not isinstance(values, list) or not all(type(value) in (int, float) for value in values):
            raise keys.fail(cell, "has no list of numbers. Give each id the indices of its features.")
    cells = _cells_of(keys, nodes)
    flat = np.array([value for values in lists.values() for value in values], np.float64)
    lengths = np.array([len(values) for values in lists.values()])
    odd = (flat < 0) | (flat != np.floor(flat))
    if reading.indices is None:  # in later data, only for a run from before this was kept
        reading.indices = not odd.any() and not (config.for_training and shape_of(lengths, flat) == "vector")
    if reading.indices and odd.any():
        cell = np.searchsorted(np.cumsum(lengths), odd.argmax(), side="right")
        raise keys.fail(cell, f"has {flat[odd.argmax()]}, which is no index. List indices, as in training.")
    if not reading.indices:
        length = usual_length(lengths)
        if len(bad := np.flatnonzero(lengths != length)):
            raise keys.fail(bad[0], f"has {lengths[bad[0]]} numbers, not {length}, and they are no indices.")
        return FoundFeatures({}, rows_of(flat.reshape(len(lengths), -1).astype(np.float32), cells))
    check_width(width := int(min(flat.max(initial=0), 1e18)) + 1, f"The features in {source}")
    entries = np.repeat(np.arange(len(lengths)), lengths), flat.astype(np.int32)
    matrix = scipy.sparse.csr_array((np.ones(len(flat), np.float32), entries), (len(lengths), width))
    matrix.data[:] = 1
    return FoundFeatures({}, rows_of(matrix, cells), indexed=True)


def _by_position(value: Any, source: str, nodes: Numbering) -> Any:
    """Align a matrix with the nodes: by the node table's order or, without one, by ids as row numbers."""
    sparse = to_scipy(value)
    matrix = to_numpy(value, source) if sparse is None else scipy.sparse.csr_array(sparse)
    if matrix.ndim not in (1, 2) or matrix.dtype.kind not in "biuf":
        raise InputError(f"{source} must hold numbers with a row a node, not {matrix.dtype} {matrix.shape}.")
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    rows = Ids.of(None, matrix.shape[0]).find(nodes.ids)
    if nodes.source is None:
        if (rows < 0).any():
            stray = quoted(nodes.ids[int(rows.argmin())])
            raise InputError(f"{source} has no row {stray}. Give a node table whose order its rows follow.")
        return rows_of(matrix, rows)
    if matrix.shape[0] != nodes.listed:
        raise InputError(
            f"{source} has {matrix.shape[0]:,} rows, but {nodes.source} has {nodes.listed:,}. "
            "Give one a node."
        )
    cells = np.arange(len(nodes))
    if (rows >= 0).all() and (rows != cells).any():
        log.warning(
            f"The rows of {source} are taken in the order of {nodes.source}, not by the ids as numbers."
        )
    return rows_of(matrix, np.where(cells < nodes.listed, cells, -1))
