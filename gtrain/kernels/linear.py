"""Linear maps of dense or sparse rows, written into reused memory. Weights are (inputs, outputs)."""

from typing import Any

import torch
from torch import Tensor

from gtrain.kernels import backend
from gtrain.kernels.aggregate import aggregate
from gtrain.kernels.product import product, transposed_product
from gtrain.kernels.rows import Rows
from gtrain.memory import buffers


def linear(x: Rows | Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(x, Rows):
        if not isinstance(x.table, Tensor):
            return add_bias(aggregate(x.table, Rows(weight)), bias)
        x = x.dense()
    if x.shape[1] != len(weight):
        raise ValueError(f"Rows of width {x.shape[1]} were given for a weight with {len(weight)} inputs")
    if not backend.compiled(weight.device):
        return x @ weight if bias is None else torch.addmm(bias, x, weight)
    dtype = backend.compute_dtype(weight.device)
    return _Product.apply(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def segment_linear(x: Tensor, weights: Tensor, sizes: list[int] | Tensor) -> Tensor:
    """Multiply each run of `sizes` rows by its own matrix of `weights`.

    Where the host does not know the runs, they are of one length, and a tensor names the matrix of each.
    """
    if isinstance(sizes, Tensor):
        tiles = x.unflatten(0, (len(sizes), -1))
        return torch.bmm(tiles, weights.index_select(0, sizes)).flatten(0, 1)
    if not backend.compiled(x.device):
        return torch.cat([part @ weight for part, weight in zip(x.split(sizes), weights, strict=True)])
    return _SegmentProduct.apply(x, weights.to(x.dtype), sizes)


def add_bias(fresh: Tensor, bias: Tensor | None) -> Tensor:
    """Add in place, to a tensor that nothing else has seen."""
    return fresh if bias is None else fresh.add_(bias.to(fresh.dtype))


class _Product(torch.autograd.Function):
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


class _SegmentProduct(torch.autograd.Function):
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
