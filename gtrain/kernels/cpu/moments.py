"""Each column's variance and mean, for batch norm. torch's take longer than the layer that they follow."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gtrain.arrays import Array
from gtrain.kernels.cpu.floats import load, narrow, raw
from gtrain.kernels.cpu.threads import over_rows
from gtrain.kernels.jit import kernel
from gtrain.memory import buffers


class Moments(torch.autograd.Function):
    """Each column's variance and mean, with their gradient."""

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
