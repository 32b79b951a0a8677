"""Matrix Market files: an adjacency matrix as a table of edges, or a matrix of features or labels."""

import io
import logging
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from gtrain.errors import InputError
from gtrain.graph.build.raw import check_nodes
from gtrain.graph.ids import Ids
from gtrain.memory import limit
from gtrain.memory.arrow import even_chunks
from gtrain.readers import signatures
from gtrain.readers.columns.column import TEXT
from gtrain.readers.files import open_bytes
from gtrain.readers.tables.table import Table, check_room

log = logging.getLogger("gtrain")

_AN_ENTRY = 48  # bytes, with its mirror image and while it is parsed
_UNREADABLE = ValueError, OverflowError, RuntimeError, IndexError


def _unreadable(file: Path, error: Exception) -> InputError:
    return InputError(f"{file} is no valid Matrix Market file: {str(error).rstrip('.')}. Export it again.")


def shape_of(file: Path) -> tuple[int, int]:
    with open_bytes(file) as stream:
        lines = (line.removeprefix(b"\xef\xbb\xbf").split() for line in stream)
        sizes = next((words for words in lines if words and not words[0].startswith(b"%")), [])
    if len(sizes) < 2 or not all(size.isdigit() for size in sizes):
        raise InputError(f"{file} is Matrix Market, but has no line with its size. Export it again.")
    check_nodes(max(shape := (int(sizes[0]), int(sizes[1]))))
    return shape


def read_matrix(file: Path) -> Any:
    from scipy.io import mminfo, mmread

    with open_bytes(file, progress=True) as stream:
        limit.need(2 * stream.seek(0, 2), f"Reading {file} (whole, unlike CSV or Parquet)")
        stream.seek(0)
        text = stream.read().removeprefix(b"\xef\xbb\xbf").lstrip()
    if signatures.format_of(text[: signatures.HEAD]) is None:
        field = b"pattern" if len(text.rstrip().rpartition(b"\n")[2].split()) == 2 else b"real"
        text = b"%%MatrixMarket matrix coordinate " + field + b" general\n" + text
    try:
        _, _, entries, _, field, _ = mminfo(io.BytesIO(text))
        if field == "complex":
            raise ValueError("it holds complex numbers")
        if entries > len(text):
            raise ValueError(f"it is too short for the {entries:,} entries that it states")
    except _UNREADABLE as error:
        raise _unreadable(file, error) from None
    limit.need(_AN_ENTRY * entries, f"Reading the {entries:,} entries of {file}")
    try:
        return mmread(io.BytesIO(text if text.endswith(b"\n") else text + b"\n"))
    except _UNREADABLE as error:
        raise _unreadable(file, error) from None


def numbered_nodes(file: Path, count: int, first: int) -> Table:
    """Return the node table of a matrix that has none, so that a node without an edge is kept."""
    check_room(count, f"Numbering the {count:,} rows of {file}")
    ids = pa.array(np.arange(first, first + count)).cast(TEXT)
    return Table.of(f"{file} (its rows, numbered from {first})", ["id"], [ids], np.arange(count) + 1)


def read_edges(file: Path, ends: list[Ids]) -> list[Table]:
    """An entry is an edge from its row to its column. `ends` has the ids of one node type, or of two."""
    matrix = scipy.sparse.coo_array(read_matrix(file))
    if len(ends) == 1 and matrix.shape[0] != matrix.shape[1]:
        raise InputError(
            f"{file} has {matrix.shape[0]:,} rows and {matrix.shape[1]:,} columns, so it does not join "
            "nodes of one type. Give its two types in a graph.toml, or give it as data.feature_file."
        )
    src = _ids_of_rows(file, matrix.shape[0], ends[0])
    dst = src if len(ends) == 1 else _ids_of_rows(file, matrix.shape[1], ends[1])
    weighted = bool((matrix.data != 1).any())
    tables = []
    for chunk in even_chunks(matrix.nnz, 32):
        columns = {"src": src.take(matrix.row[chunk]), "dst": dst.take(matrix.col[chunk])}
        if weighted:
            columns["weight"] = pa.array(matrix.data[chunk])
        tables.append(
            Table.of(str(file), list(columns), columns.values(), np.arange(chunk.start, chunk.stop) + 1)
        )
    return tables


def _ids_of_rows(file: Path, count: int, ids: Ids) -> Any:
    """Return each row's id: its number from 1 or from 0 if the nodes have those, else by table order."""
    if count <= len(ids):
        for first in (1, 0):
            numbers = pa.array(np.arange(first, first + count)).cast(TEXT)
            places = ids.match(numbers)
            if (places < 0).any():
                continue
            if first == 0 and (places != np.arange(count)).any():
                log.warning(
                    f"The rows of {file} are taken as the ids 0 to {count - 1:,}, "
                    "not in the order of the node table."
                )
            return numbers
    if count != len(ids):
        raise InputError(
            f"{file} has {count:,} rows or columns, but the node table has {len(ids):,} nodes. "
            "List one node for each, in the matrix's order."
        )
    log.info(f"The rows of {file} are taken in the order of the node table.")
    return ids.arrow


def read_labels(file: Path, ids: Ids) -> Table:
    """One column holds each node's class. Several mark the classes that a node has."""
    matrix = read_matrix(file)
    if matrix.shape[0] == 1 < matrix.shape[1]:
        matrix = matrix.T
    nodes = _ids_of_rows(file, matrix.shape[0], ids)
    if matrix.shape[1] == 1:
        labels = pa.array((matrix.toarray() if scipy.sparse.issparse(matrix) else matrix)[:, 0])
    else:
        (marks := scipy.sparse.csr_array(matrix)).eliminate_zeros()
        if (marks.data != 1).any():
            raise InputError(f"{file} must hold one column of classes, or 0 and 1 with a column a class.")
        counts = np.diff(marks.indptr)
        if counts.max() > 1:
            labels = pa.LargeListArray.from_arrays(marks.indptr.astype(np.int64), marks.indices)
        else:
            labels = pa.array(marks.argmax(axis=1).ravel(), mask=counts == 0)
    return Table.of(str(file), ["id", "label"], [nodes, labels], np.arange(len(nodes)) + 1)
