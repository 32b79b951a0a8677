"""From input nodes to the first layer's rows: features as they lie, or an encoder for each node type."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gtrain.graph.batch import Inputs, TypeInputs
from gtrain.graph.block import row_shares
from gtrain.graph.graph import Graph
from gtrain.kernels import backend
from gtrain.kernels.jit import Array
from gtrain.kernels.linear import linear
from gtrain.kernels.rows import Rows
from gtrain.kernels.sparse import SparseMatrix
from gtrain.models.config import ModelConfig
from gtrain.models.label_inputs import LabelColumns, training_features
from gtrain.models.layer import glorot, zeros

_NORMS = {"none": None, "l1": 1, "l2": 2}


class TypeEncoder(nn.Module):
    """A type's vector, plus a linear map of its columns, plus a learned row for each of `nodes`."""

    def __init__(self, columns: int, nodes: int, width: int, deviation: float) -> None:
        super().__init__()
        self.bias = zeros(width) if columns else nn.Parameter(glorot(1, width).detach()[0])
        self.weight = glorot(columns, width) if columns else None
        self.embedding = nn.Embedding(nodes, width, sparse=True) if nodes else None
        if self.embedding is not None:
            nn.init.normal_(self.embedding.weight, std=deviation)

    def forward(self, members: Array, columns: Rows | None, dropout: float) -> Tensor:
        if columns is None or self.weight is None:
            out = self.bias.expand(len(members), -1)
        else:
            out = linear(columns, self.weight, self.bias)
        if self.embedding is not None:
            rows = self.embedding(torch.from_numpy(members).to(out.device))
            out = out + functional.dropout(rows, dropout)
        return out.to(backend.compute_dtype(out.device))


class InputEncoder(nn.Module):
    def __init__(self, graph: Graph, config: ModelConfig, outputs: int, takes_sparse: bool) -> None:
        super().__init__()
        self.dropout, self.norm = config.input_dropout, _NORMS[config.input_norm]
        columns = [0 if kind.features is None else kind.features.width for kind in graph.node_types]
        self.labels = None
        if config.label_inputs:
            # Multi-label targets take one more column, to tell "none of the classes" from "not shown".
            self.labels = LabelColumns(outputs + graph.multi_label, self._scaled(training_features(graph)))
            columns[0] += self.labels.count
        features = graph.target.features
        as_they_lie = len(columns) == 1 and features is not None and (takes_sparse or not features.is_sparse)
        self.width = columns[0] if as_they_lie else config.hidden
        embedded = [
            kind.count if kind.features is None and config.embeds(number) else 0
            for number, kind in enumerate(graph.node_types)
        ]
        # A small start adds no noise. Targets with no input of their own need a large one, to be told apart.
        deviation = 0.5 if features is None and not embedded[0] else 0.01
        self.types = nn.ModuleList(
            TypeEncoder(width, nodes, self.width, deviation)
            for width, nodes in zip(columns, embedded, strict=True)
            if not as_they_lie
        )

    def forward(self, inputs: Inputs) -> Rows:
        dropout = self.dropout if self.training else 0.0
        columns = [self._columns(inputs, part, dropout) for part in inputs.types]
        if not self.types:
            assert columns[0] is not None
            return columns[0]
        parts = [
            self.types[part.node_type](part.members, rows, dropout)
            for part, rows in zip(inputs.types, columns, strict=True)
        ]
        if len(parts) == 1:
            return Rows(parts[0])
        places = np.concatenate([part.places for part in inputs.types if part.places is not None])
        joined = torch.cat(parts)
        return Rows(
            torch.empty_like(joined).index_copy_(0, torch.from_numpy(places).to(joined.device), joined)
        )

    def _columns(self, inputs: Inputs, part: TypeInputs, dropout: float) -> Rows | None:
        features = self._scaled(part.features)
        if features is not None and dropout:
            features = _dropped(features, dropout)
        if part.node_type != 0 or self.labels is None:
            return features
        return self.labels(inputs, part.members, features)

    def _scaled(self, features: Rows | None) -> Rows | None:
        return features if features is None or self.norm is None else _unit_rows(features, self.norm)


def _unit_rows(features: Rows, norm: int) -> Rows:
    if isinstance(table := features.table, SparseMatrix):
        shares = row_shares(table.indptr, np.abs(table.values) ** norm)
        return Rows(table.with_values(np.copysign(shares ** (1 / norm), table.values)))
    return Rows(functional.normalize(features.dense(), norm))


def _dropped(features: Rows, dropout: float) -> Rows:
    if isinstance(table := features.table, SparseMatrix):
        return Rows(table.with_values(functional.dropout(torch.from_numpy(table.values), dropout).numpy()))
    return Rows(functional.dropout(features.dense(), dropout))
