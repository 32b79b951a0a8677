"""Feature matrices, dense or scipy's CSR, put together on a spill arena from blocks of rows."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import scipy.sparse

from gtrain.arrays import Array
from gtrain.memory.arrow import CHUNK_BYTES, even_chunks
from gtrain.memory.spill import SpillArena


def stacked(blocks: Iterable[Any], rows: int, arena: SpillArena | None = None) -> Any:
    """Return at least one block, all dense or all sparse, as one matrix of so many rows."""
    first, arena = next(blocks := iter(blocks)), arena or SpillArena()
    if scipy.sparse.issparse(first):
        return _stacked_sparse(chain([first], blocks), (rows, first.shape[1]), arena)
    matrix, row = arena.zeros((rows, first.shape[1]), first.dtype), 0
    for block in chain([first], blocks):
        matrix[row : (row := row + len(block))] = block
    return matrix


def _stacked_sparse(blocks: Iterable[Any], shape: tuple[int, int], arena: SpillArena) -> Any:
    aside, indices, values = SpillArena(), [], []
    indptr, row = np.zeros(shape[0] + 1, np.int64), 0
    for block in blocks:
        indptr[row : row + len(block.indptr)] = indptr[row] + block.indptr
        row += block.shape[0]
        indices.append(aside.put(block.indices.astype(np.int32, copy=False)))
        values.append(aside.put(block.data.astype(np.float32, copy=False)))
    index = np.int32 if indptr[-1] < 2**31 else np.int64  # scipy would copy the indices into indptr's type
    arrays = (
        np.concatenate(values, out=arena.zeros(indptr[-1], np.float32)),
        np.concatenate(indices, out=arena.zeros(indptr[-1], index)),
        arena.put(indptr.astype(index)),
    )
    return scipy.sparse.csr_array(arrays, shape)


def side_by_side(parts: Sequence[Any], *, sparse: bool) -> Any:
    """Return matrices with the same rows as one of float32."""
    rows, width = parts[0].shape[0], sum(part.shape[1] for part in parts)
    if sparse:
        pieces = (
            [scipy.sparse.csr_array(p[chunk], dtype=np.float32) for p in parts] for chunk in _chunks(parts)
        )
        return stacked((scipy.sparse.hstack(blocks, format="csr") for blocks in pieces), rows)
    pieces = ([_dense(part[chunk]) for part in parts] for chunk in even_chunks(rows, width))
    return stacked((np.hstack(blocks, dtype=np.float32) for blocks in pieces), rows)


def rows_of(matrix: Any, rows: Array) -> Any:
    """Return these rows, and zeros for each -1."""
    if np.array_equal(rows, np.arange(matrix.shape[0])):
        return matrix
    size = 4 * matrix.size / max(1, matrix.shape[0])
    return stacked((_few_rows(matrix, rows[chunk]) for chunk in even_chunks(len(rows), size)), len(rows))


def _few_rows(matrix: Any, rows: Array) -> Any:
    found = matrix[rows[there := rows >= 0]]
    if scipy.sparse.issparse(matrix):
        indptr = found.indptr[np.append(0, np.cumsum(there))]
        return scipy.sparse.csr_array((found.data, found.indices, indptr), (len(rows), matrix.shape[1]))
    block = np.zeros((len(rows), matrix.shape[1]), matrix.dtype)
    block[there] = found
    return block


def _dense(block: Any) -> Array:
    return block.toarray() if scipy.sparse.issparse(block) else block


def _chunks(parts: Sequence[Any]) -> Iterator[slice]:
    """Yield chunks of rows with about as many entries each."""
    rows = parts[0].shape[0]
    before = np.arange(rows + 1) * sum(p.shape[1] for p in parts if not scipy.sparse.issparse(p))
    for part in filter(scipy.sparse.issparse, parts):
        before += part.indptr
    cuts = np.unique(np.searchsorted(before, np.arange(CHUNK_BYTES // 4, before[-1], CHUNK_BYTES // 4)))
    return (slice(*ends) for ends in pairwise([0, *cuts[cuts < rows].tolist(), rows]))
