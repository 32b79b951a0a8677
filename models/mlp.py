"""A linear layer that reads no edges."""

from typing import ClassVar

from torch import Tensor

from gtrain.graph.tensor_block import AnyBlock
from gtrain.kernels.ops import linear
from gtrain.kernels.rows import Rows
from gtrain.models.layer import Layer, LayerSpec, glorot, zeros


class Mlp(Layer):
    """A linear map of each node's own row."""

    reads_edges: ClassVar[bool] = False

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__(spec)
        self.weight, self.bias = glorot(spec.inputs, spec.outputs), zeros(spec.outputs)

    def forward(self, block: AnyBlock, x: Rows) -> Tensor:
        return linear(x, self.weight, self.bias)
