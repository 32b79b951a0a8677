"""Training labels as inputs (Shi et al. 2021; Wang et al. 2021). No node is scored while it sees its own."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from gtrain.arrays import Array
from gtrain.graph.batch import Batch, Inputs
from gtrain.graph.graph import Graph
from gtrain.graph.tensor_batch import TensorBatch
from gtrain.kernels.rows import Rows
from gtrain.kernels.sparse import SparseMatrix, indptr_of
from gtrain.kernels.torch.draw import bits

_HIDDEN_SHARE = 0.5  # of a batch's training nodes, at most
_FOLDS = 4
_LENGTHS = 2  # a shown label is as long as this many rows of features
_MEASURED_ROWS = 4096


class LabelColumns(nn.Module):
    """The input columns that show labels, scaled so that the features do not drown them.

    Beside 128 standardised features, a label of 1 takes several times the epochs to be learned.
    """

    def __init__(self, count: int, training_features: Rows | None) -> None:
        super().__init__()
        self.count, self.size = count, float(np.float32(_LENGTHS * _typical_length(training_features)))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.size)

    def set_extra_state(self, state: Tensor) -> None:
        self.size = float(state)

    def shown(self, inputs: Inputs, members: Array) -> SparseMatrix:
        """Return a row for each of the target nodes `members`: its label if that may be shown, else zeros."""
        examples = inputs.graph.examples
        places = examples.shown(members, inputs.hidden)
        entries = examples.kind.row_entries(torch.from_numpy(examples.labels[members[places]]))
        columns, values = (table.numpy() for table in entries)
        kept = np.nonzero(values)
        indptr, indices = indptr_of(places[kept[0]], len(members)), columns[kept].astype(np.int32)
        return SparseMatrix(indptr, indices, values[kept] * np.float32(self.size), self.count)


def training_features(graph: Graph) -> Rows | None:
    """Return the features of some training nodes, spread evenly over them all."""
    train, features = graph.splits["train"], graph.target.features
    return None if features is None else features.take(train[:: len(train) // _MEASURED_ROWS + 1].copy())


def _typical_length(rows: Rows | None) -> float:
    if rows is None or not len(rows):
        return 1.0
    values = rows.table.values if isinstance(rows.table, SparseMatrix) else rows.dense().float().numpy()
    return float(np.sqrt(np.square(values, dtype=np.float64).sum() / len(rows))) or 1.0


def hide_for_training(batch: Batch, generator: torch.Generator | None = None) -> Batch:
    """Hide the labels of output nodes, up to half of the batch's labels, and score only those nodes."""
    is_training = batch.graph.examples.is_training
    candidates = np.flatnonzero(batch.scored & is_training(batch.output_nodes))
    room = max(1, int(_HIDDEN_SHARE * np.count_nonzero(is_training(batch.input_nodes))))
    weights = batch.loss_weights
    if len(candidates) > room:
        left_shown = candidates[torch.randperm(len(candidates), generator=generator).numpy()[room:]]
        weights = np.ones(len(batch.output_nodes), np.float32) if weights is None else weights.copy()
        weights[left_shown] = 0
    batch = replace(batch, loss_weights=weights)
    return _hiding(batch, batch.output_nodes[batch.scored])


def hide_on_device(batch: TensorBatch, seed: Tensor) -> TensorBatch:
    """`hide_for_training` for a batch that the device sampled: its first inputs are its output nodes."""
    shown, weights, rows = batch.inputs.shown, batch.weights, batch.rows
    assert shown is not None and weights is not None
    kind = batch.graph.examples.kind
    known = kind.known(shown)
    candidates = (weights > 0) & known[rows]
    room = (_HIDDEN_SHARE * known.sum()).long().clamp(min=1)
    order = torch.where(candidates, bits(seed, rows) >> 1, (1 << 63) - 1).argsort()
    ranks = torch.empty_like(order).scatter_(0, order, rows)
    weights = torch.where(candidates & (ranks >= room), 0, weights)
    hidden = torch.nn.functional.pad(weights > 0, (0, len(shown) - len(rows)))
    return replace(batch, weights=weights, inputs=replace(batch.inputs, shown=kind.masked(shown, ~hidden)))


def hide_outputs(batch: Batch) -> Batch:
    return _hiding(batch, batch.output_nodes)


def _hiding(batch: Batch, nodes: Array) -> Batch:
    return replace(batch, inputs=replace(batch.inputs, hidden=np.sort(nodes)))


def assign_folds(graph: Graph) -> Array:
    """Return each target node's fold: the pass that hides its label, or -1 outside the training split."""
    train, assigned = graph.splits["train"], np.full(graph.target.count, -1, np.int8)
    assigned[train] = np.random.default_rng(0).permutation(len(train)) % _FOLDS
    return assigned


def folds(graph: Graph, nodes: Array, assigned: Array | None = None) -> list[tuple[Array, Array | None]]:
    """Return passes that cover `nodes`, each as a mask over them and the labels to hide in it."""
    train, fold = graph.splits["train"], assign_folds(graph) if assigned is None else assigned
    return [(fold[nodes] == k, None if k < 0 else train[fold[train] == k]) for k in np.unique(fold[nodes])]
