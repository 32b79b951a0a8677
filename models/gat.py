"""Graph attention (Veličković et al. 2018), and with relation embeddings (Simple-HGN; Lv et al. 2021)."""

from typing import ClassVar

import torch
from torch import Tensor

from gtrain.errors import InputError
from gtrain.graph.tensor_block import AnyBlock
from gtrain.kernels.ops import add_bias, attend, linear
from gtrain.kernels.rows import Rows
from gtrain.models.layer import Layer, LayerSpec, glorot, zeros

_RELATION_WIDTH = 32


class Gat(Layer):
    """A graph attention layer.

    Each node attends to itself too. Edge weights, and a sampler's, multiply the softmax's terms.
    """

    own_keys: ClassVar[tuple[str, ...]] = ("heads", "attention_dropout")

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__(spec)
        self.heads, self.dropout = 1 if spec.last else spec.config.heads, spec.config.attention_dropout
        if spec.outputs % self.heads:
            raise InputError(f"model.heads={self.heads} must divide model.hidden={spec.outputs}.")
        self.weight, self.bias = glorot(spec.inputs, spec.outputs), zeros(spec.outputs)
        self.attention = glorot(2, self.heads, spec.outputs // self.heads)  # of sources, of destinations
        self.edge_floats = 2 * self.heads
        self.loop_kind: int | None = None  # where edges have kinds, that of a self-loop

    def projects_first(self, sources: int, destinations: int, edges: int) -> bool:
        return True

    def project(self, x: Rows) -> Tensor:
        # The scores are linear in x, so the one product gives them too.
        by_head = self.weight.unflatten(1, (1, self.heads, -1))
        return linear(x, torch.cat([self.weight, (by_head * self.attention).sum(dim=3).flatten(1)], dim=1))

    def combine(self, block: AnyBlock, projected: Rows) -> Tensor:
        edges, dropout = block.attention_edges(self.loop_kind), self.dropout if self.training else 0.0
        return add_bias(attend(edges, projected, self.heads, dropout, self._scores_of_kinds()), self.bias)

    def _scores_of_kinds(self) -> Tensor | None:
        return None


class Rgat(Gat):
    """A relational graph attention layer.

    An edge's relation adds to its score. The self-loop is a relation of its own.
    """

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__(spec)
        self.relations = glorot(len(spec.graph.relations) + 1, _RELATION_WIDTH)
        self.relation_attention = glorot(_RELATION_WIDTH, self.heads)
        self.loop_kind = len(spec.graph.relations)

    def _scores_of_kinds(self) -> Tensor:
        return (self.relations @ self.relation_attention).float()
