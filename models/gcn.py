"""Graph convolution (Kipf and Welling 2017)."""

from typing import ClassVar

from torch import Tensor

from gtrain.graph.tensor_block import AnyBlock
from gtrain.kernels.ops import add_bias, aggregate, linear
from gtrain.kernels.rows import Rows
from gtrain.models.layer import Layer, LayerSpec, glorot, zeros


class Gcn(Layer):
    """A GCN layer: a linear map of the degree-normalised sum over neighbours."""

    own_keys: ClassVar[tuple[str, ...]] = ("adjacency",)

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__(spec)
        self.adjacency = spec.config.adjacency
        self.weight, self.bias = glorot(spec.inputs, spec.outputs), zeros(spec.outputs)

    def projects_first(self, sources: int, destinations: int, edges: int) -> bool:
        return self.cheaper_projected(sources, destinations, edges, maps=1)

    def project(self, x: Rows) -> Tensor:
        return linear(x, self.weight)

    def combine(self, block: AnyBlock, projected: Rows) -> Tensor:
        return add_bias(aggregate(block.normalised(self.adjacency), projected), self.bias)

    def direct(self, block: AnyBlock, x: Rows) -> Tensor:
        return linear(aggregate(block.normalised(self.adjacency), x), self.weight, self.bias)
