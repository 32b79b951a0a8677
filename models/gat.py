"""Graph attention (Veličković et al. 2018), and with relation embeddings (Simple-HGN; Lv et al. 2021)."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from gtrain.errors import InputError
from gtrain.graph.block import Block
from gtrain.kernels.attention import Links, attend
from gtrain.kernels.linear import add_bias, linear
from gtrain.kernels.rows import Rows
from gtrain.models.layer import Layer, LayerSpec, glorot, zeros

_RELATION_WIDTH = 32


class Gat(Layer):
    """Each node attends to itself too. Edge weights, and a sampler's, multiply the softmax's terms."""

    own_keys: ClassVar[tuple[str, ...]] = ("heads", "attention_dropout")

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__(spec)
        self.heads, self.dropout = 1 if spec.last else spec.config.heads, spec.config.attention_dropout
        if spec.outputs % self.heads:
            raise InputError(f"model.heads={self.heads} must divide model.hidden={spec.outputs}.")
        self.weight, self.bias = glorot(spec.inputs, spec.outputs), zeros(spec.outputs)
        self.attention = glorot(2, self.heads, spec.outputs // self.heads)  # of sources, of destinations
        self.edge_floats = 2 * self.heads

    def projects_first(self, sources: int, destinations: int, edges: int) -> bool:
        return True

    def project(self, x: Rows) -> Tensor:
        # The scores are linear in x, so the one product gives them too.
        by_head = self.weight.unflatten(1, (1, self.heads, -1))
        return linear(x, torch.cat([self.weight, (by_head * self.attention).sum(dim=3).flatten(1)], dim=1))

    def derive(self, block: Block) -> tuple[Links]:
        return (Links(block.looped(block.estimates(block.graph.plain_weights))[0]),)

    def combine(self, block: Block, projected: Rows) -> Tensor:
        (links,), dropout = self.structure(block), self.dropout if self.training else 0.0
        return add_bias(attend(links, projected, self.heads, dropout, self._scores_of_kinds()), self.bias)

    def _scores_of_kinds(self) -> Tensor | None:
        return None


class Rgat(Gat):
    """An edge's relation adds to its score. The self-loop is a relation of its own."""

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__(spec)
        self.relations = glorot(len(spec.graph.relations) + 1, _RELATION_WIDTH)
        self.relation_attention = glorot(_RELATION_WIDTH, self.heads)

    def derive(self, block: Block) -> tuple[Links]:
        matrix, edges = block.looped(block.estimates(block.graph.edge_weights))
        kinds = np.append(block.relations, np.int32(len(self.relations) - 1))[edges]  # a loop's edge is -1
        return (Links(matrix, kinds),)

    def _scores_of_kinds(self) -> Tensor:
        return (self.relations @ self.relation_attention).float()
