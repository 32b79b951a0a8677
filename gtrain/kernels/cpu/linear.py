"""Linear maps of dense or sparse rows, written into reused memory. Weights are (inputs, outputs)."""

from typing import Any

import torch
from torch import Tensor

from gtrain.kernels.cpu.product import product, transposed_product
from gtrain.memory import buffers


class Product(torch.autograd.Function):
    """`x @ weight + bias`, with its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        of_x = product(gradient, weight.T) if wants_x else None
        if not wants_weight:
            return of_x, None, gradient.sum(dim=0) if wants_bias else None
        of_bias = gradient.new_empty(gradient.shape[1]) if wants_bias else None
        return of_x, transposed_product(x, gradient, of_bias), of_bias


class SegmentProduct(torch.autograd.Function):
    """Consecutive segments of rows, each times its own weight matrix, with the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, sizes: list[int]) -> Tensor:
        ctx.save_for_backward(x, weights)
        ctx.sizes = sizes
        return _segment_product(x, weights, sizes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weights = ctx.saved_tensors
        of_weights = buffers.empty(weights.shape, weights.dtype)
        for number, pair in enumerate(zip(x.split(ctx.sizes), gradient.split(ctx.sizes), strict=True)):
            of_weights[number] = transposed_product(*pair)
        of_x = _segment_product(gradient, weights.mT, ctx.sizes) if ctx.needs_input_grad[0] else None
        return of_x, of_weights, None


def _segment_product(x: Tensor, weights: Tensor, sizes: list[int]) -> Tensor:
    out = buffers.empty((len(x), weights.shape[2]), x.dtype)
    for part, weight, into in zip(x.split(sizes), weights, out.split(sizes), strict=True):
        product(part, weight, out=into)
    return out
