"""Aggregation, a row a program. The backward pass adds with atomics, so it needs no transpose."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gtrain.kernels import cuda
from gtrain.kernels.tensor_matrix import TensorMatrix

_MOST_COLUMNS, _ENTRIES = 256, 8  # of a program's tile


def aggregate(matrix: TensorMatrix, x: Tensor, index: Tensor | None, root: int, dtype: torch.dtype) -> Tensor:
    return _Aggregate.apply(x, index, matrix, root, dtype)


class _Aggregate(torch.autograd.Function):
    """A sparse matrix times source rows in Triton, with the rows' gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, index: Tensor | None, matrix: TensorMatrix, root: int, dtype: torch.dtype
    ) -> Tensor:
        rows, width = matrix.shape[0], x.shape[1] // 2 if root < 0 else x.shape[1]
        out = x.new_empty(rows, 2 * width if root > 0 else width, dtype=dtype)
        columns = min(triton.next_power_of_2(width), _MOST_COLUMNS)
        grid, csr = (rows, triton.cdiv(width, columns)), (matrix.indptr, matrix.indices, matrix.values)
        shapes = root, width, x.shape[1], out.shape[1], columns
        gather[grid](*csr, index, x.contiguous(), out, *shapes, _ENTRIES, num_warps=2, **cuda.OPTIONS)
        ctx.state = grid, csr, shapes, x.shape, x.dtype
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        grid, csr, shapes, shape, dtype = ctx.state
        out = gradient.new_zeros(shape, dtype=torch.float32)
        with cuda.guarded(out.device):
            scatter[grid](*csr, gradient.contiguous(), out, *shapes, num_warps=2, **cuda.OPTIONS)
        return out.to(dtype), None, None, None, None


@triton.jit
def gather(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    index: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    ROOT: tl.constexpr,
    WIDTH: tl.constexpr,
    X_WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    at, end = tl.load(indptr + row), tl.load(indptr + row + 1)
    length = tl.maximum(end - at, 1).to(tl.float32)
    sums = tl.zeros((ENTRIES, COLUMNS), tl.float32)
    while at < end:
        entry = at + tl.arange(0, ENTRIES)
        real = entry < end
        source = tl.load(indices + entry, real, 0).to(tl.int64)
        if index is not None:
            source = tl.load(index + source, real, 0).to(tl.int64)
        tile = tl.load(x + source[:, None] * X_WIDTH + column[None, :], real[:, None] & inside[None, :], 0.0)
        tile = tile.to(tl.float32)
        if values is not None:
            tile *= tl.load(values + entry, real, 0.0)[:, None]
        sums += tile
        at += ENTRIES
    total = tl.sum(sums, 0)
    if values is None:
        total /= length
    if ROOT != 0:
        own = row
        if index is not None:
            own = tl.load(index + row).to(tl.int64)
        own_row = tl.load(x + own * X_WIDTH + (X_WIDTH - WIDTH) + column, inside, 0.0).to(tl.float32)
        if ROOT > 0:
            tl.store(out + row * OUT_WIDTH + WIDTH + column, own_row, inside)
        else:
            total += own_row
    tl.store(out + row * OUT_WIDTH + column, total, inside)


@triton.jit
def scatter(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    gradient: tl.tensor,
    out: tl.tensor,
    ROOT: tl.constexpr,
    WIDTH: tl.constexpr,
    X_WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    at, end = tl.load(indptr + row), tl.load(indptr + row + 1)
    if ROOT != 0:
        of_own = tl.load(gradient + row * OUT_WIDTH + (OUT_WIDTH - WIDTH) + column, inside, 0.0)
        own = out + row * X_WIDTH + (X_WIDTH - WIDTH) + column
        tl.atomic_add(own, of_own.to(tl.float32), inside, sem="relaxed")
    incoming = tl.load(gradient + row * OUT_WIDTH + column, inside, 0.0).to(tl.float32)
    if values is None:
        incoming /= tl.maximum(end - at, 1).to(tl.float32)
    while at < end:
        source = tl.load(indices + at).to(tl.int64)
        share = incoming
        if values is not None:
            share = incoming * tl.load(values + at)
        tl.atomic_add(out + source * X_WIDTH + column, share, inside, sem="relaxed")
        at += 1
