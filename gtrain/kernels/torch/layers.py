"""The layers' operations in plain torch."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from gtrain.kernels.operands import EPSILON, SLOPE, Root
from gtrain.kernels.tensor_matrix import TensorMatrix, product, row_shares


def aggregate(matrix: TensorMatrix, x: Tensor, index: Tensor | None, root: Root) -> Tensor:
    if index is not None and x.dtype == torch.float32:  # then rows are read where they lie
        matrix = replace(matrix, indices=index[matrix.indices])
    else:
        x, index = (x if index is None else x.index_select(0, index)).float(), None
    if root == Root.NONE:
        return product(matrix, x)
    own = x[: matrix.shape[0]] if index is None else x.index_select(0, index[: matrix.shape[0]])
    if root == Root.BESIDE:
        return torch.cat([product(matrix, x), own], dim=1)
    # As a table of half rows, whose first halves are the even ones. A slice would be copied.
    halves = replace(matrix, indices=2 * matrix.indices.long())
    return product(halves, x.reshape(-1, x.shape[1] // 2)) + own.chunk(2, dim=1)[1]


def attend(
    matrix: TensorMatrix,
    x: Tensor,
    index: Tensor | None,
    heads: int,
    kept: Tensor | None,
    added: Tensor | None,
) -> Tensor:
    """`kept` and `added` have a number for each entry and head."""
    x = x if index is None else x.index_select(0, index)
    count, rows, priors = matrix.shape[0], matrix.entry_rows(), matrix.weights()[:, None]
    values, of_sources, of_rows = x.float().split([x.shape[1] - 2 * heads, heads, heads], dim=1)
    scores = of_sources.index_select(0, matrix.indices) + of_rows.index_select(0, rows.clamp(max=count - 1))
    scores = functional.leaky_relu(scores if added is None else scores + added, SLOPE)
    scores = torch.where(priors > 0, scores, torch.finfo(scores.dtype).min)
    top = scores.new_full((count + 1, heads), -torch.inf)
    top.scatter_reduce_(0, rows[:, None].expand(-1, heads), scores.detach(), "amax")
    weights = row_shares((scores - top[rows]).exp() * priors, rows, count)
    weights = weights if kept is None else weights * kept
    pairs = zip(weights.unbind(1), values.chunk(heads, dim=1), strict=True)
    sums = [product(matrix.with_values(weight.contiguous()), part) for weight, part in pairs]
    return torch.cat(sums, dim=1).to(x.dtype)


def activate(x: Tensor, scale: Tensor, shift: Tensor, *, standardise: bool, dropout: float) -> Tensor:
    if standardise:
        y = functional.layer_norm(x.float(), scale.shape, scale, shift, EPSILON)
    else:
        y = torch.addcmul(shift, x.float(), scale)
    return functional.dropout(y.relu(), dropout).to(x.dtype)


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.var_mean(x.float(), dim=0, correction=0)
