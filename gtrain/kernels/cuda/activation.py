"""Norm, ReLU and dropout in one kernel. The backward pass reads the mask from the output's zeros."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gtrain.kernels import cuda

_TILE, _WIDEST = 1024, 8192  # elements; a row must fit in a program's registers
_STEPS = 8  # tiles of a backward program, which so has fewer partial sums to write


def activate(
    x: Tensor, scale: Tensor, shift: Tensor, standardise: bool, dropout: float, epsilon: float
) -> Tensor | None:
    if x.shape[1] > _WIDEST:
        return None
    # From torch's generator and on the device, so that a replayed step draws anew.
    seed = torch.randint(1 << 31, (1,), device=x.device) if dropout else None
    return _Activate.apply(x.contiguous(), scale, shift, seed, standardise, float(dropout), epsilon)


class _Activate(torch.autograd.Function):
    """Norm, ReLU and dropout in Triton, with their gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        shift: Tensor,
        seed: Tensor | None,
        standardise: bool,
        dropout: float,
        epsilon: float,
    ) -> Tensor:
        out, columns = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
        ctx.rows = max(1, _TILE // columns)
        ctx.options = len(x), dropout, epsilon, standardise, x.shape[1], columns, ctx.rows
        activate_rows[(triton.cdiv(len(x), ctx.rows),)](
            x, scale, shift, seed, out, *ctx.options, **cuda.OPTIONS
        )
        ctx.save_for_backward(x, scale, out)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, out = ctx.saved_tensors
        of_x, sums = (
            torch.empty_like(x),
            scale.new_empty(triton.cdiv(len(x), _STEPS * ctx.rows), 2, len(scale)),
        )
        with cuda.guarded(x.device):
            activate_back[(len(sums),)](
                gradient.contiguous(), x, scale, out, of_x, sums, *ctx.options, _STEPS, **cuda.OPTIONS
            )
        return of_x, *sums.sum(dim=0), None, None, None, None


@triton.jit(do_not_specialize=["count"])
def activate_rows(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    dropout: tl.tensor,
    epsilon: tl.tensor,
    STANDARDISE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside, place = (row < count) & (column < WIDTH), row * WIDTH + column
    y = tl.load(x + place, inside, 0.0).to(tl.float32)
    if STANDARDISE:
        y = tl.where(inside, y - tl.sum(y, 1)[:, None] / WIDTH, 0.0)
        y *= tl.rsqrt(tl.sum(y * y, 1)[:, None] / WIDTH + epsilon)
    y = y * tl.load(scale + column, column < WIDTH, 0.0) + tl.load(shift + column, column < WIDTH, 0.0)
    y = tl.where(y <= 0, 0.0, y)  # NaN passes through
    if seed is not None:
        # MurmurHash3's finaliser. Philox would take longer than the memory does.
        bits = (place.to(tl.uint32) * 0x2C1B3C6D) ^ tl.load(seed).to(tl.uint32)
        bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
        bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
        y *= tl.where((bits >> 8).to(tl.float32) >= dropout * 16777216.0, 1.0 / (1.0 - dropout), 0.0)
    tl.store(out + place, y, inside)


@triton.jit(do_not_specialize=["count"])
def activate_back(
    gradient: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    of_x: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    dropout: tl.tensor,
    epsilon: tl.tensor,
    STANDARDISE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    column = columns[None, :]
    factor = tl.load(scale + column, column < WIDTH, 0.0)
    of_scale, of_shift = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(STEPS):
        row = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        inside, place = (row < count) & (column < WIDTH), row * WIDTH + column
        y = tl.load(x + place, inside, 0.0).to(tl.float32)
        passed = tl.load(gradient + place, inside, 0.0).to(tl.float32) / (1.0 - dropout)
        passed = tl.where(tl.load(out + place, inside, 0.0).to(tl.float32) > 0, passed, 0.0)
        result = passed * factor
        if STANDARDISE:
            y = tl.where(inside, y - tl.sum(y, 1)[:, None] / WIDTH, 0.0)
            inverse = tl.rsqrt(tl.sum(y * y, 1)[:, None] / WIDTH + epsilon)
            y *= inverse
            along = tl.sum(result, 1)[:, None] + y * tl.sum(result * y, 1)[:, None]
            result = (result - along / WIDTH) * inverse
        of_scale += passed * y
        of_shift += passed
        tl.store(of_x + place, result, inside)
    tl.store(sums + program * 2 * WIDTH + columns, tl.sum(of_scale, 0), columns < WIDTH)
    tl.store(sums + program * 2 * WIDTH + WIDTH + columns, tl.sum(of_shift, 0), columns < WIDTH)
