"""GraphSAGE with the mean aggregator (Hamilton, Ying and Leskovec 2017)."""

import torch
from torch import Tensor, nn

from gtrain.graph.tensor_block import AnyBlock
from gtrain.kernels.operands import Root
from gtrain.kernels.ops import add_bias, aggregate, linear
from gtrain.kernels.rows import Rows
from gtrain.models.layer import Layer, LayerSpec, glorot, zeros


class Sage(Layer):
    """A GraphSAGE layer: a linear map of the neighbours' mean, plus one of the node's own row."""

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__(spec)
        # [neighbours | own], so that wide sparse inputs read it as it lies.
        self.weight = nn.Parameter(torch.cat(list(glorot(2, spec.inputs, spec.outputs).detach()), dim=1))
        self.bias = zeros(spec.outputs)

    def projects_first(self, sources: int, destinations: int, edges: int) -> bool:
        return self.cheaper_projected(sources, destinations, edges, maps=2)

    def project(self, x: Rows) -> Tensor:
        return linear(x, self.weight)

    def combine(self, block: AnyBlock, projected: Rows) -> Tensor:
        return add_bias(aggregate(block.mean, projected, Root.ADDED), self.bias)

    def direct(self, block: AnyBlock, x: Rows) -> Tensor:
        beside = aggregate(block.mean, x, Root.BESIDE)
        return linear(beside, torch.cat(self.weight.chunk(2, dim=1)), self.bias)
