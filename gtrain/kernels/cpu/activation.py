"""Norm, ReLU and dropout in one pass over memory. The dropout mask is redrawn, never stored."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gtrain.arrays import Array
from gtrain.kernels.cpu.floats import load, narrow, raw
from gtrain.kernels.cpu.random import bits
from gtrain.kernels.cpu.threads import over_rows
from gtrain.kernels.jit import kernel
from gtrain.kernels.operands import EPSILON
from gtrain.memory import buffers


class Activate(torch.autograd.Function):
    """Norm, ReLU and dropout on the CPU, with their gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, options: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(x, scale, shift)
        ctx.options, ctx.moments = options, np.empty((len(x), 2), np.float32)
        out = buffers.empty(x.shape, x.dtype)
        inputs = raw(x), raw(scale), raw(shift), ctx.moments
        over_rows(_forward, len(x), x.numel(), *inputs, raw(out), *options)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, shift = ctx.saved_tensors
        out = buffers.empty(x.shape, x.dtype)
        inputs = raw(x), raw(scale), raw(shift), ctx.moments, raw(gradient)
        parts = over_rows(_backward, len(x), x.numel(), *inputs, raw(out), *ctx.options)
        of_scale, of_shift = torch.from_numpy(np.sum(parts, axis=0))
        return out, of_scale, of_shift, None


@kernel
def _draw_mask(mask: Array, seed: int, row: int, dropout: float) -> None:
    """Fill one row's mask with 0 or 1 / (1 - dropout), from a 32-bit hash that vectorises."""
    key = bits(seed, row)
    first, step = np.uint32(key), np.uint32(np.uint32(key >> np.uint64(32)) | np.uint32(1))
    threshold, kept = np.uint32(dropout * 2.0**32), np.float32(1 / (1 - dropout))
    for column in range(len(mask)):
        h = np.uint32(first + np.uint32(np.uint32(column) * step))
        h = np.uint32(np.uint32(h ^ (h >> np.uint32(16))) * np.uint32(0x85EBCA6B))
        h = np.uint32(np.uint32(h ^ (h >> np.uint32(13))) * np.uint32(0xC2B2AE35))
        mask[column] = kept if h >= threshold else np.float32(0)


@kernel
def _forward(
    start: int,
    stop: int,
    x: Array,
    scale: Array,
    shift: Array,
    moments: Array,
    out: Array,
    standardise: bool,
    dropout: float,
    seed: int,
) -> None:
    width, zero = x.shape[1], np.float32(0)
    mask = np.ones(width, np.float32)
    for row in range(start, stop):
        mean, inverse = zero, np.float32(1)
        if standardise:
            for column in range(width):
                mean += load(x[row, column])
            mean /= np.float32(width)
            squares = zero
            for column in range(width):
                centred = load(x[row, column]) - mean
                squares += centred * centred
            inverse = np.float32(1) / np.sqrt(squares / np.float32(width) + np.float32(EPSILON))
        moments[row, 0], moments[row, 1] = mean, inverse
        if dropout:
            _draw_mask(mask, seed, row, dropout)
        for column in range(width):
            y = (load(x[row, column]) - mean) * inverse * scale[column] + shift[column]
            out[row, column] = narrow(zero if y <= zero else y * mask[column], out)  # NaN passes through


@kernel
def _backward(
    start: int,
    stop: int,
    x: Array,
    scale: Array,
    shift: Array,
    moments: Array,
    gradient: Array,
    out: Array,
    standardise: bool,
    dropout: float,
    seed: int,
) -> Array:
    """Write the gradient of `x`; return these rows' part of the gradients of `scale` and `shift`."""
    width, zero = x.shape[1], np.float32(0)
    mask, passed = np.ones(width, np.float32), np.empty(width, np.float32)
    standard, sums = np.empty(width, np.float32), np.zeros((2, width), np.float32)
    for row in range(start, stop):
        mean, inverse = moments[row, 0], moments[row, 1]
        if dropout:
            _draw_mask(mask, seed, row, dropout)
        for column in range(width):
            z = (load(x[row, column]) - mean) * inverse
            masked = load(gradient[row, column]) * mask[column]
            standard[column] = z
            passed[column] = zero if z * scale[column] + shift[column] <= zero else masked
        for column in range(width):
            sums[0, column] += passed[column] * standard[column]
            sums[1, column] += passed[column]
        along_mean, along_row = zero, zero
        if standardise:
            for column in range(width):
                along_mean += passed[column] * scale[column]
                along_row += passed[column] * scale[column] * standard[column]
        along_mean, along_row = along_mean / np.float32(width), along_row / np.float32(width)
        for column in range(width):
            rest = passed[column] * scale[column] - along_mean - standard[column] * along_row
            out[row, column] = narrow(rest * inverse, out)
    return sums
