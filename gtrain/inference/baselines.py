"""Two cheap models to compare with: one reads only the edges, and one only the features."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gtrain.graph.graph import Graph
from gtrain.inference import tables
from gtrain.inference.metrics import Judge, node_losses
from gtrain.inference.spreading import Spreader, as_logits, label_table
from gtrain.kernels import buffers
from gtrain.kernels.jit import Array
from gtrain.kernels.linear import linear
from gtrain.kernels.rows import Rows

_ALPHAS, _ALPHA_WITHOUT_VALIDATION, _SPREADING_STEPS = (0.5, 0.8, 0.9, 0.97), 0.9, 20
_TRACE = 1e-4
_HIDDEN, _BATCH, _LEAST_BATCH = 128, 1024, 128
_FLOATS_OF_A_BATCH, _BATCHES_AT_ONCE = 1 << 19, 8
_ROUNDS, _STEPS_OF_A_ROUND, _PATIENCE = 12, 20, 2
_COPIES_OF_A_WEIGHT = 6  # itself, its gradient, two moments, the best so far and the next best
_MOST_JUDGED = 5_000
_DENSE_LR, _SPARSE_LR, _PRIOR = 0.01, 0.1, 0.1


def weight_bytes(graph: Graph, outputs: int) -> int:
    """Return what training the features model holds, which cannot go to disk."""
    if (features := graph.target.features) is None:
        return 0
    return 4 * _COPIES_OF_A_WEIGHT * features.width * (outputs if features.is_sparse else _HIDDEN)


def label_propagation(spreader: Spreader, nodes: Array, judge: Judge) -> Tensor:
    """Return logits for `nodes`. One that no label reaches gets the commonest answer."""
    graph, alpha = spreader.graph, _ALPHA_WITHOUT_VALIDATION
    start = label_table(graph, graph.num_outputs)
    mean = start.sum(dim=0, keepdim=True) / len(graph.splits["train"])
    prior = as_logits(mean, torch.zeros(graph.num_outputs), _TRACE, graph.multi_label)

    def logits(spread: Tensor) -> Tensor:
        return tables.mapped(lambda rows: as_logits(rows, prior, _TRACE, graph.multi_label), spread)

    if len(judge.nodes):
        tried = spreader.spread(start, _ALPHAS, _SPREADING_STEPS, judge.nodes)
        alpha = _ALPHAS[int(np.argmax([judge(logits(rows)) for rows in tried]))]
    return logits(spreader.spread(start, [alpha], _SPREADING_STEPS, nodes)[0])


def features_only(graph: Graph, nodes: Array, judge: Judge) -> Tensor:
    """Return logits for `nodes` from a linear model of sparse features, or a small MLP of dense ones."""
    rng = np.random.default_rng(0)
    judge = Judge(graph, rng.permutation(judge.nodes)[:_MOST_JUDGED], judge.monitor)
    model = _Classifier.of(graph, rng)
    best, kept, waited = -math.inf, model.weights, 0
    with buffers.reusing():
        for _ in _rounds(model, graph, rng):
            if not len(judge.nodes):
                continue
            if (merit := judge(model.predict(judge.nodes))) > best:
                best, kept, waited = merit, [weight.detach().clone() for weight in model.weights], 0
            elif (waited := waited + 1) > _PATIENCE:
                break
        model.weights = kept
        return model.predict(nodes)


@dataclass(eq=False)
class _Classifier:
    features: Rows
    weights: list[Tensor]  # each layer's matrix, and then its bias
    centre: Tensor | None  # with `spread`, what standardises dense features
    spread: Tensor

    @classmethod
    def of(cls, graph: Graph, rng: np.random.Generator) -> "_Classifier":
        features, classes = graph.target.features, graph.num_outputs
        assert features is not None
        sample = features.take(
            rng.permutation(graph.splits["train"])[: _BATCHES_AT_ONCE * _batch_size(features)]
        )
        if not isinstance(sample.table, Tensor):
            length = math.sqrt(np.square(sample.table.values, dtype=float).sum() / len(sample)) or 1.0
            weights = [torch.zeros(features.width, classes), torch.zeros(classes)]
            return cls(features, weights, None, torch.tensor(length))
        spread, centre = torch.std_mean(sample.dense(), dim=0, correction=0)
        first = torch.from_numpy(rng.standard_normal((features.width, _HIDDEN), np.float32))
        weights = [first / features.width**0.5, torch.zeros(_HIDDEN), torch.zeros(_HIDDEN, classes)]
        return cls(
            features, [*weights, torch.zeros(classes)], centre, torch.where(spread > 0, spread, math.inf)
        )

    def __call__(self, nodes: Array) -> Tensor:
        rows, weights = self.features.take(nodes), self.weights
        if self.centre is None:
            return linear(rows, weights[0]) / self.spread + weights[1]
        hidden = linear((rows.dense() - self.centre) / self.spread, weights[0], weights[1])
        return linear(hidden.relu(), weights[2], weights[3])

    @torch.no_grad()
    def predict(self, nodes: Array) -> Tensor:
        out, step = (
            tables.blank(len(nodes), len(self.weights[-1])),
            _BATCHES_AT_ONCE * _batch_size(self.features),
        )
        for start in range(0, len(nodes), step):
            out[start : start + step] = self(nodes[start : start + step])
        return out


def _batch_size(features: Rows) -> int:
    """Wide dense rows come in smaller batches, so that a step stays cheap."""
    return (
        _BATCH if features.is_sparse else max(_LEAST_BATCH, min(_BATCH, _FLOATS_OF_A_BATCH // features.width))
    )


def _rounds(model: _Classifier, graph: Graph, rng: np.random.Generator) -> Iterator[None]:
    """Train, with a learning rate that falls to nothing, and pause after each round."""
    train, lr = graph.splits["train"], _SPARSE_LR if model.centre is None else _DENSE_LR
    weights = [weight.requires_grad_() for weight in model.weights]
    # A prior of fixed strength: the more labels, the less it counts.
    decay = _PRIOR / (len(train) * (graph.num_outputs if graph.multi_label else 1))
    optimiser = torch.optim.Adam(weights, weight_decay=decay, fused=True)
    size = _batch_size(model.features)
    for done in range(_ROUNDS):
        optimiser.param_groups[0]["lr"] = lr * (1 - done / _ROUNDS)
        for _ in range(_STEPS_OF_A_ROUND):
            batch = train if len(train) <= size else rng.choice(train, size)
            optimiser.zero_grad()
            node_losses(model(batch), torch.from_numpy(graph.labels[batch])).mean().backward()
            optimiser.step()
        yield
