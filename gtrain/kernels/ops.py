"""Each operation, and the one choice of what runs it: a compiled CPU kernel, Triton, or plain torch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gtrain.kernels import backend, cuda
from gtrain.kernels.cpu.activation import Activate
from gtrain.kernels.cpu.aggregate import Aggregate
from gtrain.kernels.cpu.attention import Attend
from gtrain.kernels.cpu.linear import Product, SegmentProduct
from gtrain.kernels.cpu.moments import Moments
from gtrain.kernels.jit import NO_INDEX
from gtrain.kernels.operands import EPSILON, SLOPE, AttentionEdges, Root
from gtrain.kernels.rows import Rows
from gtrain.kernels.sparse import Matrix, SparseMatrix, on_device
from gtrain.kernels.tensor_matrix import Sizer, ranges
from gtrain.kernels.torch import draw as plain_draw
from gtrain.kernels.torch import layers as plain
from gtrain.memory.transfer import send


def aggregate(matrix: Matrix, x: Rows, root: Root = Root.NONE) -> Tensor:
    """Return `matrix @ x`, with each destination's own row used as `root` says."""
    if len(x) != matrix.columns:
        raise ValueError(f"{len(x)} source rows were given for a matrix with {matrix.columns} columns")
    device, dtype = x.device, backend.compute_dtype(x.device)
    if isinstance(matrix, SparseMatrix) and backend.compiled(device):
        return Aggregate.apply(*x.in_place(), matrix, root, dtype)
    operands = on_device(matrix, device), *x.tensors()
    out = cuda.attempt("aggregate.aggregate", device, *operands, int(root), dtype)
    return plain.aggregate(*operands, root).to(dtype) if out is None else out


def attend(edges: AttentionEdges, x: Rows, heads: int, dropout: float, added: Tensor | None = None) -> Tensor:
    """Return each row's sum of values, weighted by the shares of `matrix.values * exp(leaky_relu(score))`.

    A row of `x` is [the values of each head | its scores as a source | its scores as a destination].
    `added` is what each kind of entry adds to each head's score.
    """
    matrix, device, kept = edges.matrix, x.device, None
    if len(x) != matrix.columns:
        raise ValueError(f"{len(x)} source rows were given for a matrix with {matrix.columns} columns")
    if dropout:
        kept = torch.rand(len(matrix.indices), heads, device=device).ge_(dropout).div_(1 - dropout)
    if isinstance(matrix, SparseMatrix) and backend.compiled(device):
        (table, index), nothing = x.in_place(), torch.empty(0, heads)
        kinds, added = (NO_INDEX, nothing) if added is None else (np.asarray(edges.kinds), added)
        return Attend.apply(table, added, (matrix, index, kinds, (nothing if kept is None else kept).numpy()))
    if added is not None and edges.kinds is not None:
        added = functional.embedding(send(edges.kinds, device), added)  # few rows: atomics would queue
    operands = on_device(matrix, device), *x.tensors(), heads, kept, added
    out = cuda.attempt("attention.attend", device, *operands, SLOPE)
    return plain.attend(*operands) if out is None else out


def activate(x: Tensor, scale: Tensor, shift: Tensor, *, standardise: bool, dropout: float) -> Tensor:
    """Return `dropout(relu(x * scale + shift))`, with each row standardised first for layer norm."""
    if not backend.compiled(x.device):
        out = cuda.attempt("activation.activate", x.device, x, scale, shift, standardise, dropout, EPSILON)
        return (
            plain.activate(x, scale, shift, standardise=standardise, dropout=dropout) if out is None else out
        )
    seed = int(torch.randint(1 << 62, ())) if dropout else 0
    return Activate.apply(x, scale, shift, (standardise, float(dropout), seed))


def linear(x: Rows | Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight + bias`, for dense or sparse rows. Weights are (inputs, outputs)."""
    if isinstance(x, Rows):
        if not isinstance(x.table, Tensor):
            return add_bias(aggregate(x.table, Rows(weight)), bias)
        x = x.dense()
    if x.shape[1] != len(weight):
        raise ValueError(f"Rows of width {x.shape[1]} were given for a weight with {len(weight)} inputs")
    if not backend.compiled(weight.device):
        return x @ weight if bias is None else torch.addmm(bias, x, weight)
    dtype = backend.compute_dtype(weight.device)
    return Product.apply(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def segment_linear(x: Tensor, weights: Tensor, sizes: list[int] | Tensor) -> Tensor:
    """Multiply each run of `sizes` rows by its own matrix of `weights`.

    Where the host does not know the runs, they are of one length, and a tensor names the matrix of each.
    """
    if isinstance(sizes, Tensor):
        tiles = x.unflatten(0, (len(sizes), -1))
        return torch.bmm(tiles, weights.index_select(0, sizes)).flatten(0, 1)
    if not backend.compiled(x.device):
        return torch.cat([part @ weight for part, weight in zip(x.split(sizes), weights, strict=True)])
    return SegmentProduct.apply(x, weights.to(x.dtype), sizes)


def add_bias(fresh: Tensor, bias: Tensor | None) -> Tensor:
    """Add in place, to a tensor that nothing else has seen."""
    return fresh if bias is None else fresh.add_(bias.to(fresh.dtype))


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's variance and mean."""
    return Moments.apply(x) if backend.compiled(x.device) else plain.moments(x)


def masked_moments(x: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """`moments` of the rows where `real` is true."""
    shares = (real / real.sum())[:, None]
    mean = (x.float() * shares).sum(dim=0)
    return ((x.float() - mean).square() * shares).sum(dim=0), mean


def pick_uniformly(
    lows: Tensor, sizes: Tensor, starts: Tensor, seed: Tensor, room: int, most: int, any_whole: bool
) -> Tensor:
    """Draw from runs of edges by Floyd's algorithm, on a device. From one seed, these are the host's draws.

    A run starts at `lows` and has `sizes` edges. `starts` are the row pointers of the edges to draw from
    each: `most` at most or, with `any_whole`, perhaps all. They rise within a run, cut or padded to `room`.
    """
    edges = ranges(lows, starts.diff(), room)[1] if any_whole else lows.new_zeros(room)
    if most <= 0 or not room:
        return edges
    drawn = cuda.attempt("draw.uniform", lows.device, lows, sizes, starts, seed, edges, most)
    return plain_draw.pick_uniformly(lows, sizes, starts, seed, edges, most) if drawn is None else drawn


def pick_lowest(
    lows: Tensor,
    sizes: Tensor,
    starts: Tensor,
    seed: Tensor,
    room: int,
    sources: Tensor,
    relations: Tensor | None,
    sizer: Sizer,
) -> Tensor:
    """LABOR's draw: the edges whose sources, with their `relations` if given, drew the lowest numbers."""
    if not room:
        return lows.new_zeros(0)
    runs = lows, sizes, starts, seed
    drawn = cuda.attempt("draw.lowest", lows.device, *runs, lows.new_zeros(room), sources, relations)
    return plain_draw.pick_lowest(*runs, room, sources, relations, sizer) if drawn is None else drawn
