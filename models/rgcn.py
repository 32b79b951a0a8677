"""Relational graph convolution (Schlichtkrull et al. 2018), with a root weight for each node type."""

from typing import ClassVar

import torch
from torch import Tensor

from gtrain.graph.relation_groups import relation_groups
from gtrain.graph.tensor_block import AnyBlock
from gtrain.kernels.ops import add_bias, aggregate, segment_linear
from gtrain.kernels.rows import Rows
from gtrain.memory.transfer import send
from gtrain.models.layer import Layer, LayerSpec, glorot, zeros


class Rgcn(Layer):
    """A relational GCN layer. Only the (destination, relation) pairs that have an edge are computed."""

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

    def direct(self, block: AnyBlock, x: Rows) -> Tensor:
        groups = relation_groups(block, len(self.weight if self.mixture is None else self.mixture))
        of_edges, of_roots = (send(kinds, self.weight.device) for kinds in (groups.relations, groups.types))
        if self.mixture is None:
            weights = self.weight.index_select(0, of_edges)
        else:
            weights = torch.tensordot(self.mixture.index_select(0, of_edges), self.weight, dims=1).float()
        weights = torch.cat([weights, self.root.index_select(0, of_roots)])
        messages = segment_linear(aggregate(groups.means, x), weights, groups.segments)
        return add_bias(aggregate(groups.sums, Rows(messages)), self.bias)
