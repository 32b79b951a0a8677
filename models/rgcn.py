"""Relational graph convolution (Schlichtkrull et al. 2018), with a root weight for each node type."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from gtrain.graph.block import Block, row_shares
from gtrain.kernels.aggregate import aggregate
from gtrain.kernels.jit import Array
from gtrain.kernels.linear import add_bias, segment_linear
from gtrain.kernels.rows import Rows
from gtrain.kernels.sparse import SparseMatrix, entry_rows
from gtrain.kernels.transfer import send
from gtrain.models.layer import Layer, LayerSpec, glorot, zeros


class Rgcn(Layer):
    """Only the (destination, relation) pairs that have an edge are computed."""

    takes_sparse: ClassVar[bool] = False
    own_keys: ClassVar[tuple[str, ...]] = ("bases",)

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__(spec)
        relations, bases = max(1, len(spec.graph.relations)), spec.config.bases
        self.weight = glorot(bases or relations, spec.inputs, spec.outputs)
        self.mixture = glorot(relations, bases) if bases else None
        self.root = glorot(len(spec.graph.node_types), spec.inputs, spec.outputs)
        self.bias = zeros(spec.outputs)
        self.edge_floats = spec.inputs + spec.outputs

    def derive(self, block: Block) -> tuple[Any, ...]:
        relations = len(self.weight if self.mixture is None else self.mixture)
        means, sums, kinds, sizes = _groups(block, relations)
        return means, sums, kinds[kinds < relations], kinds[kinds >= relations] - relations, sizes.tolist()

    def direct(self, block: Block, x: Rows) -> Tensor:
        means, sums, *kinds, sizes = self.structure(block)
        of_edges, of_roots = (send(numbers, self.weight.device) for numbers in kinds)
        if self.mixture is None:
            weights = self.weight.index_select(0, of_edges)
        else:
            weights = torch.tensordot(self.mixture.index_select(0, of_edges), self.weight, dims=1).float()
        weights = torch.cat([weights, self.root.index_select(0, of_roots)])
        messages = segment_linear(aggregate(means, x), weights, sizes)
        return add_bias(aggregate(sums, Rows(messages)), self.bias)


def _groups(block: Block, relations: int) -> tuple[SparseMatrix, SparseMatrix, Array, Array]:
    """Return the matrix that averages each group, the one that sums a destination's groups, and the kinds
    of group with the number of each. A destination's own row is a group of the kind `relations + its type`.
    """
    rows, count = entry_rows(block.indptr), block.num_destinations
    starts = np.flatnonzero(np.diff(rows, prepend=-1) | np.diff(block.relations, prepend=-1))
    own = np.arange(count, dtype=np.int32)
    indptr = np.concatenate([starts, block.num_edges + np.arange(count + 1)])
    weights = np.concatenate([block.estimates(block.graph.edge_weights), np.ones(count, np.float32)])
    indices = np.concatenate([block.indices, own])
    means = SparseMatrix(indptr, indices, row_shares(indptr, weights), block.num_sources)
    kinds = np.concatenate([block.relations[starts], relations + block.graph.types_of(block.destinations)])
    order = np.argsort(kinds.astype(np.min_scalar_type(kinds.max(initial=0))), kind="stable")
    owners = np.concatenate([rows[starts], own])[order]
    spread = SparseMatrix(np.arange(len(order) + 1), owners, np.ones(len(order), np.float32), count)
    sizes = np.bincount(kinds)
    return means.take(order), spread.transposition[0], np.flatnonzero(sizes), sizes[sizes > 0]
