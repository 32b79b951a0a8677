"""Each column's variance and mean, for batch norm. torch's take longer than the layer that they follow."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gtrain.arrays import Array
from gtrain.kernels import backend
from gtrain.kernels.floats import load, narrow, raw
from gtrain.kernels.jit import kernel
from gtrain.kernels.threads import over_rows
from gtrain.memory import buffers


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    return _Moments.apply(x) if backend.compiled(x.device) else moments_twin(x)


def masked_moments(x: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """`moments` of the rows where `real` is true."""
    shares = (real / real.sum())[:, None]
    mean = (x.float() * shares).sum(dim=0)
    return ((x.float() - mean).square() * shares).sum(dim=0), mean


def moments_twin(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.var_mean(x.float(), dim=0, correction=0)


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, square = torch.from_numpy(np.sum(over_rows(_sums, len(x), x.numel(), raw(x)), axis=0) / len(x))
        ctx.save_for_backward(x)
        ctx.mean = mean.float().numpy()
        return (square - mean.square()).clamp_min(0).float(), mean.float()

    @staticmethod
    def backward(ctx: Any, of_variance: Tensor, of_mean: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        out = buffers.empty(x.shape, x.dtype)
        slope, offset = raw(2 * of_variance / len(x)), raw(of_mean / len(x))
        over_rows(_backward, len(x), x.numel(), raw(x), ctx.mean, slope, offset, raw(out))
        return out


@kernel
def _sums(start: int, stop: int, x: Array) -> Array:
    sums = np.zeros((2, x.shape[1]))  # fp64, so that the squares survive a large mean
    plain, squares = sums[0], sums[1]
    for row in range(start, stop):
        for column in range(x.shape[1]):
            value = np.float64(load(x[row, column]))
            plain[column] += value
            squares[column] += value * value
    return sums


@kernel
def _backward(start: int, stop: int, x: Array, mean: Array, slope: Array, offset: Array, out: Array) -> None:
    for row in range(start, stop):
        for column in range(x.shape[1]):
            centred = load(x[row, column]) - mean[column]
            out[row, column] = narrow(centred * slope[column] + offset[column], out)
