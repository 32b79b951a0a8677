"""Aggregation: a sparse matrix times source rows, with the destination's own row handled in the same pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gtrain.arrays import Array
from gtrain.kernels.cpu.floats import load, narrow, prefetch, raw
from gtrain.kernels.cpu.row_sum import LANES, MOST_VECTORS, row_sum
from gtrain.kernels.cpu.threads import over_rows
from gtrain.kernels.jit import NO_INDEX, kernel
from gtrain.kernels.operands import Root
from gtrain.kernels.sparse import SparseMatrix
from gtrain.memory import buffers


class Aggregate(torch.autograd.Function):
    """A sparse matrix times source rows on the CPU, with the rows' gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, index: Array, matrix: SparseMatrix, root: Root, dtype: torch.dtype
    ) -> Tensor:
        ctx.state = matrix, root, x.dtype
        return _multiply(matrix, x, index, root, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        matrix, root, dtype = ctx.state
        # Over the transpose each thread owns its rows: no atomics, and a repeatable sum.
        transpose, _ = matrix.transposition
        return _multiply(transpose, gradient, NO_INDEX, Root(-root), dtype), None, None, None, None


def _multiply(matrix: SparseMatrix, x: Tensor, index: Array, root: Root, dtype: torch.dtype) -> Tensor:
    rows, roots = matrix.shape[0], min(matrix.shape)
    width = x.shape[1] // 2 if root == Root.ADDED else x.shape[1]
    out = buffers.empty((rows, 2 * width if root == Root.BESIDE else width), dtype)
    # `row_sum` reads by address, and a user's transform may leave a block with a strided view.
    csr = matrix.indptr, np.ascontiguousarray(matrix.indices, np.int32), np.ascontiguousarray(matrix.values)
    work = (len(matrix.indices) + rows) * width
    over_rows(_aggregate, rows, work, *csr, raw(x), index, raw(out), int(root), roots)
    return out


@kernel
def _rows_of(index: Array, sources: Array) -> Array:
    rows = np.empty(len(sources), np.int32)
    for i in range(len(sources)):
        rows[i] = index[np.uint32(sources[i])]
    return rows


@kernel
def _cuts(width: Any) -> Array:
    """Cut the columns into about equal parts that fit in the registers. Below one vector, into none."""
    vectors = -(-width // LANES)
    parts = -(-vectors // MOST_VECTORS) if width >= LANES else 0
    cuts = np.full(parts + 1, width)
    for part in range(parts):
        cuts[part] = vectors * part // parts * LANES
    return cuts


@kernel
def _aggregate(
    start: int,
    stop: int,
    indptr: Array,
    indices: Array,
    values: Array,
    x: Array,
    index: Array,
    out: Array,
    root: int,
    roots: int,
) -> None:
    width = np.uint64(min(x.shape[1], out.shape[1]))  # unsigned offsets need no wrap-around check
    indexed, first = len(index) > 0, indptr[start]
    sources, values = indices[first : indptr[stop]], values[first : indptr[stop]]
    if indexed:
        sources = _rows_of(index, sources)
    total, cuts = np.empty(width, np.float32), _cuts(np.int64(width))
    for row in range(start, stop):
        has_root = root != 0 and row < roots
        own = np.int64(index[row]) if indexed and has_root else row
        if root != 0 and row + 2 < roots:
            soon = np.int64(index[row + 2]) if indexed else row + 2
            for line in range(np.int64(width) * (root < 0), x.shape[1], 64 // x.itemsize):
                prefetch(x, soon * x.shape[1] + line)
        entries = indptr[row] - first, indptr[row + 1] - first
        for part in range(len(cuts) - 1):
            row_sum(x, sources, values, entries, (cuts[part], cuts[part + 1]), total)
        if width < LANES:
            total[:] = 0
            for entry in range(entries[0], entries[1]):
                for column in range(width):
                    total[column] += values[entry] * load(x[sources[entry], column])
        if has_root and root < 0:
            for column in range(width):
                total[column] += load(x[own, width + column])
        for column in range(width):
            out[row, column] = narrow(total[column], out)
        if root > 0 and has_root:
            for column in range(width):
                out[row, width + column] = narrow(load(x[own, column]), out)
        elif root > 0:
            for column in range(width):
                out[row, width + column] = 0
