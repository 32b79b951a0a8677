"""Edge softmax and aggregation, a row and a head a program. The softmax is taken online, in one pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gtrain.kernels import cuda
from gtrain.kernels.tensor_matrix import TensorMatrix

_ENTRIES, _WIDEST = 8, 1024  # of a program's tile


def attend(
    matrix: TensorMatrix,
    x: Tensor,
    index: Tensor | None,
    heads: int,
    kept: Tensor | None,
    added: Tensor | None,
    slope: float,
) -> Tensor | None:
    """`kept` and `added` have a number for each entry and head."""
    if x.shape[1] > heads * _WIDEST:
        return None
    return _Attend.apply(x.contiguous(), added, (matrix, index, heads, kept, slope))


class _Attend(torch.autograd.Function):
    """Graph attention in Triton, with its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, added: Tensor | None, structure: tuple[Any, ...]) -> Tensor:
        matrix, index, heads, kept, slope = structure
        rows, width = matrix.shape[0], x.shape[1] // heads - 2
        out, log_sums = x.new_empty(rows, heads * width), x.new_empty(rows, heads, dtype=torch.float32)
        columns = triton.next_power_of_2(width)
        ctx.edges = matrix.indptr, matrix.indices, matrix.weights(), kept
        ctx.options, ctx.warps = (slope, heads, width, columns, _ENTRIES), max(1, columns // 128)
        attend_rows[rows, heads](
            *ctx.edges, added, index, x, out, log_sums, *ctx.options, num_warps=ctx.warps, **cuda.OPTIONS
        )
        ctx.save_for_backward(x, added, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, added, log_sums = ctx.saved_tensors
        of_x = torch.zeros_like(x, dtype=torch.float32)
        of_added = None if added is None else torch.zeros_like(added)
        tensors = added, x, log_sums, gradient.contiguous(), of_x, of_added
        with cuda.guarded(x.device):
            attend_back[tuple(log_sums.shape)](
                *ctx.edges, *tensors, *ctx.options, num_warps=ctx.warps, **cuda.OPTIONS
            )
        return of_x.to(x.dtype), of_added, None


@triton.jit
def _scores(
    priors: tl.tensor,
    added: tl.tensor,
    x: tl.tensor,
    entry: tl.tensor,
    real: tl.tensor,
    source: tl.tensor,
    of_row: tl.tensor,
    head: tl.tensor,
    slope: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Return the logarithm of each entry's term of the softmax, and the leaky ReLU's slope there."""
    score = (
        tl.load(x + source * HEADS * (WIDTH + 2) + HEADS * WIDTH + head, real, 0.0).to(tl.float32) + of_row
    )
    if added is not None:
        score += tl.load(added + entry * HEADS + head, real, 0.0)
    slopes = tl.where(score > 0, 1.0, slope)
    prior = tl.load(priors + entry, real, 0.0)
    return tl.where(prior > 0, score * slopes + tl.log(tl.maximum(prior, 1e-37)), float("-inf")), slopes


@triton.jit
def attend_rows(
    indptr: tl.tensor,
    indices: tl.tensor,
    priors: tl.tensor,
    kept: tl.tensor,
    added: tl.tensor,
    index: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    slope: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    row, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, COLUMNS)
    own = row
    if index is not None:
        own = tl.load(index + row).to(tl.int64)
    of_row = tl.load(x + own * HEADS * (WIDTH + 2) + HEADS * (WIDTH + 1) + head).to(tl.float32)
    at, end = tl.load(indptr + row), tl.load(indptr + row + 1)
    top, total = tl.full((), -3e38, tl.float32), tl.full((), 0.0, tl.float32)
    sums = tl.zeros((COLUMNS,), tl.float32)
    while at < end:
        entry = at + tl.arange(0, ENTRIES)
        real = entry < end
        source = tl.load(indices + entry, real, 0).to(tl.int64)
        if index is not None:
            source = tl.load(index + source, real, 0).to(tl.int64)
        score, _ = _scores(priors, added, x, entry, real, source, of_row, head, slope, HEADS, WIDTH)
        higher = tl.maximum(top, tl.max(score, 0))
        term, decay = tl.exp(score - higher), tl.exp(top - higher)
        top, total = higher, total * decay + tl.sum(term, 0)
        if kept is not None:
            term *= tl.load(kept + entry * HEADS + head, real, 0.0)
        place = source[:, None] * HEADS * (WIDTH + 2) + head * WIDTH + column[None, :]
        tile = tl.load(x + place, real[:, None] & (column < WIDTH)[None, :], 0.0).to(tl.float32)
        sums = sums * decay + tl.sum(tile * term[:, None], 0)
        at += ENTRIES
    tl.store(out + (row * HEADS + head) * WIDTH + column, sums / total, column < WIDTH)
    tl.store(log_sums + row * HEADS + head, top + tl.log(total))


@triton.jit
def attend_back(
    indptr: tl.tensor,
    indices: tl.tensor,
    priors: tl.tensor,
    kept: tl.tensor,
    added: tl.tensor,
    x: tl.tensor,
    log_sums: tl.tensor,
    gradient: tl.tensor,
    of_x: tl.tensor,
    of_added: tl.tensor,
    slope: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    row, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, COLUMNS)
    own = row * HEADS * (WIDTH + 2) + HEADS * (WIDTH + 1) + head
    of_row, log_sum = tl.load(x + own).to(tl.float32), tl.load(log_sums + row * HEADS + head)
    incoming = tl.load(gradient + (row * HEADS + head) * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    start, end = tl.load(indptr + row), tl.load(indptr + row + 1)
    expected, of_own = tl.full((), 0.0, tl.float32), tl.full((), 0.0, tl.float32)
    for sweep in tl.static_range(2):  # the first finds the mean that the softmax's gradient subtracts
        at = start
        while at < end:
            entry = at + tl.arange(0, ENTRIES)
            real = entry < end
            source = tl.load(indices + entry, real, 0).to(tl.int64)
            score, slopes = _scores(priors, added, x, entry, real, source, of_row, head, slope, HEADS, WIDTH)
            share = tl.exp(score - log_sum)
            weight = share
            if kept is not None:
                weight = share * tl.load(kept + entry * HEADS + head, real, 0.0)
            place = source[:, None] * HEADS * (WIDTH + 2) + head * WIDTH + column[None, :]
            inside = real[:, None] & (column < WIDTH)[None, :]
            dot = tl.sum(tl.load(x + place, inside, 0.0).to(tl.float32) * incoming[None, :], 1)
            if sweep == 0:
                expected += tl.sum(weight * dot, 0)
            else:
                of_score = slopes * (weight * dot - share * expected)
                of_own += tl.sum(of_score, 0)
                tl.atomic_add(of_x + place, weight[:, None] * incoming[None, :], inside, sem="relaxed")
                as_source = source * HEADS * (WIDTH + 2) + HEADS * WIDTH + head
                tl.atomic_add(of_x + as_source, of_score, real, sem="relaxed")
                if of_added is not None:
                    tl.store(of_added + entry * HEADS + head, of_score, real)
            at += ENTRIES
    tl.store(of_x + own, of_own)
