"""From input nodes to the first layer's rows: features as they lie, or an encoder for each node type."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse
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
from gtrain.kernels.transfer import send, with_sent
from gtrain.models.config import ModelConfig
from gtrain.models.label_inputs import LabelColumns, training_features
from gtrain.models.layer import glorot, zeros

_NORMS = {"none": None, "l1": 1, "l2": 2}


@dataclass(frozen=True, eq=False)
class _Part:
    """A type's inputs after the host's share: all the work on sparse columns, none on dense ones."""

    members: Array | Tensor
    columns: Rows | None
    labels: Array | Tensor | None = None  # to go beside dense columns

    def to(self, device: torch.device, embeds: bool, backward: bool) -> "_Part":
        if (columns := self.columns) is not None:
            table = columns.table
            columns = (
                Rows(table.to(device, backward)) if isinstance(table, SparseMatrix) else columns.to(device)
            )
        labels = None if self.labels is None else send(self.labels, device)
        return _Part(send(self.members, device) if embeds else self.members, columns, labels)


@dataclass(frozen=True, eq=False)
class _Sent:
    made_for: tuple[nn.Module, float]  # an encoder and its dropout
    parts: list[_Part]
    places: Tensor | None


class TypeEncoder(nn.Module):
    """A type's vector, plus a linear map of its columns, plus a learned row for each of `nodes`."""

    def __init__(self, columns: int, nodes: int, width: int, deviation: float) -> None:
        super().__init__()
        self.bias = zeros(width) if columns else nn.Parameter(glorot(1, width).detach()[0])
        self.weight = glorot(columns, width) if columns else None
        self.embedding = nn.Embedding(nodes, width, sparse=True) if nodes else None
        if self.embedding is not None:
            nn.init.normal_(self.embedding.weight, std=deviation)

    def forward(self, members: Array | Tensor, columns: Rows | None, dropout: float) -> Tensor:
        if columns is None or self.weight is None:
            out = self.bias.expand(len(members), -1)
        else:
            out = linear(columns, self.weight, self.bias)
        if self.embedding is not None:
            rows = self.embedding(send(members, out.device))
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

    def forward(self, inputs: Inputs, device: torch.device | None = None) -> Rows:
        """`device` is where dense features go, unless they are to stay where they are."""
        dropout, sent = self.dropout if self.training else 0.0, inputs.sent
        if sent is not None and sent.made_for == (self, dropout):
            parts, places = sent.parts, sent.places
        else:
            inputs = inputs if device is None else inputs.to(device)
            parts, places = (self._on_host(inputs, part, dropout) for part in inputs.types), _places(inputs)
        columns = [(part.members, self._finished(part, dropout)) for part in parts]
        if not self.types:
            assert columns[0][1] is not None
            return columns[0][1]
        rows = [self.types[t.node_type](*its, dropout) for t, its in zip(inputs.types, columns, strict=True)]
        if places is None:
            return Rows(rows[0])
        joined = torch.cat(rows)
        return Rows(torch.empty_like(joined).index_copy_(0, send(places, joined.device), joined))

    def send(
        self, inputs: Inputs, device: torch.device, training: bool, generator: torch.Generator
    ) -> Inputs:
        """Do the host's share of `forward` now, and send its results."""
        dropout, parts = self.dropout if training else 0.0, []
        for its in inputs.types:
            embeds = bool(self.types) and self.types[its.node_type].embedding is not None
            parts.append(self._on_host(inputs, its, dropout, generator).to(device, embeds, training))
        places = None if (on_host := _places(inputs)) is None else send(on_host, device)
        return with_sent(inputs, _Sent((self, dropout), parts, places))

    def _on_host(
        self, inputs: Inputs, part: TypeInputs, dropout: float, generator: torch.Generator | None = None
    ) -> _Part:
        labels = None if part.node_type or self.labels is None else self.labels.shown(inputs, part.members)
        if part.features is not None and not part.features.is_sparse:
            return _Part(part.members, part.features, None if labels is None else labels.to_scipy().toarray())
        if (features := self._scaled(part.features)) is None:
            return _Part(part.members, None if labels is None else Rows(labels))
        table = features.table
        assert isinstance(table, SparseMatrix)
        if dropout:
            table = table.with_values(table.values * dropout_factors(len(table.values), dropout, generator))
        if labels is not None:
            table = SparseMatrix.from_scipy(scipy.sparse.hstack([table.to_scipy(), labels.to_scipy()], "csr"))
        return _Part(part.members, Rows(table))

    def _finished(self, part: _Part, dropout: float) -> Rows | None:
        if (columns := part.columns) is None or columns.is_sparse:
            return columns
        if self.norm is not None:
            columns = _unit_rows(columns, self.norm)
        if dropout:
            columns = Rows(functional.dropout(columns.dense(), dropout))
        if part.labels is None:
            return columns
        dense = columns.dense()
        return Rows(torch.cat([dense, send(part.labels, dense.device).to(dense.dtype)], dim=1))

    def _scaled(self, features: Rows | None) -> Rows | None:
        return features if features is None or self.norm is None else _unit_rows(features, self.norm)


def _unit_rows(features: Rows, norm: int) -> Rows:
    if isinstance(table := features.table, SparseMatrix):
        shares = row_shares(table.indptr, np.abs(table.values) ** norm)
        return Rows(table.with_values(np.copysign(shares ** (1 / norm), table.values)))
    return Rows(functional.normalize(features.dense(), norm))


def _places(inputs: Inputs) -> Array | None:
    """Return where the types' rows go, one type after the other, or None for a single type."""
    if len(inputs.types) == 1:
        return None
    return np.concatenate([part.places for part in inputs.types if part.places is not None])


def dropout_factors(count: int, chance: float, generator: torch.Generator | None) -> Array:
    """Return what dropout multiplies by. torch's own takes no generator."""
    return torch.empty(count).bernoulli_(1 - chance, generator=generator).div_(1 - chance).numpy()
