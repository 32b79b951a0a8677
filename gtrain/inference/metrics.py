"""Scores of logits against labels."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gtrain.arrays import Array
from gtrain.errors import InputError
from gtrain.graph.graph import Graph
from gtrain.inference.counts import ClassCounts
from gtrain.memory import tables
from gtrain.memory.chunks import pieces
from gtrain.memory.transfer import send

SCORES = ("accuracy", "balanced_accuracy", "macro_f1", "micro_f1", "roc_auc", "loss")
_ENOUGH_TO_CHOOSE = 50_000  # nodes


@dataclass(frozen=True)
class Evaluation:
    """Scores, from 0 to 1, of the labelled ones among some nodes. Multi-label accuracy is of whole rows."""

    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    micro_f1: float
    roc_auc: float | None  # for two classes, or for several labels a node
    loss: float  # NaN if the model knows none of the nodes' classes
    count: int  # the nodes scored
    seconds: float
    logits: Tensor = field(repr=False, compare=False)  # a row for each asked node

    def scores(self) -> dict[str, float]:
        """Return the scores that apply."""
        values = {name: getattr(self, name) for name in SCORES}
        return {name: value for name, value in values.items() if value is not None and not math.isnan(value)}


def node_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each node's cross-entropy; for several labels, the mean of the binary ones."""
    if labels.ndim == 2:
        return functional.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none").mean(
            dim=1
        )
    return functional.cross_entropy(logits, labels, reduction="none")


def decide(logits: Tensor, multi_label: bool) -> Tensor:
    return (logits > 0).to(torch.int8) if multi_label else logits.argmax(dim=1)


def confidence(logits: Tensor, multi_label: bool) -> Tensor:
    """Return the probability of each node's whole answer."""
    return logits.abs().sigmoid().prod(dim=1) if multi_label else logits.softmax(dim=1).amax(dim=1)


def check_finite(logits: Tensor) -> None:
    if logits.numel() and not all(math.isfinite(end) for end in logits.aminmax()):  # NaN spreads to both
        raise FloatingPointError("The model's outputs are not finite. Lower train.lr, or scale the features.")


def evaluate(graph: Graph, nodes: Array, logits: Tensor, seconds: float = 0.0) -> Evaluation:
    """Score `logits`, which has a row for each of `nodes`. A node that is listed twice counts once."""
    rows = _first_places(nodes)
    if not len(rows := rows[graph.labelled[nodes[rows]]]):
        raise InputError("None of the nodes to score has a label.")
    scored = logits.detach().float()
    if not np.array_equal(rows, np.arange(len(nodes))):
        nodes, scored = nodes[rows], tables.taken(scored, rows)
    check_finite(scored)
    return Evaluation(
        **_counts(graph, nodes, scored).scores(),
        roc_auc=_roc_auc(graph, nodes, scored),
        loss=_loss(graph, nodes, scored),
        count=len(nodes),
        seconds=seconds,
        logits=logits,
    )


@dataclass(frozen=True, eq=False)
class ValidationScores:
    """Gives the score `monitor` of logits for the labelled `nodes`, signed so that more is better."""

    graph: Graph
    nodes: Array
    monitor: str

    def __call__(self, logits: Tensor) -> float:
        graph, nodes = self.graph, self.nodes
        if self.monitor == "loss":
            return -_loss(graph, nodes, logits)
        if self.monitor == "roc_auc" and (area := _roc_auc(graph, nodes, logits)) is not None:
            return area
        scores = _counts(graph, nodes, logits).scores()
        return scores.get(self.monitor, scores["accuracy"])

    def sample(self, most: int = _ENOUGH_TO_CHOOSE) -> "ValidationScores":
        """Return a judge of at most so many of the nodes, the same ones each time."""
        return replace(self, nodes=np.sort(np.random.default_rng(0).permutation(self.nodes)[:most]))


def _first_places(nodes: Array) -> Array:
    """Return where each distinct node first stands, by rising node."""
    if (nodes[1:] > nodes[:-1]).all():
        return np.arange(len(nodes), dtype=np.int32)
    return np.unique(nodes, return_index=True)[1]


def _counts(graph: Graph, nodes: Array, logits: Tensor) -> ClassCounts:
    def answers(span: slice) -> Array:
        return decide(logits[span], graph.multi_label).cpu().numpy()

    return _counted(graph, nodes, answers, tables.spans(logits), logits.shape[1])


def _counted(
    graph: Graph, nodes: Array, answers: Callable[[slice], Array], spans: Iterable[slice], outputs: int = 0
) -> ClassCounts:
    width = max(len(graph.classes), outputs)
    return reduce(add, (ClassCounts.of(graph.labels[nodes[span]], answers(span), width) for span in spans))


def _loss(graph: Graph, nodes: Array, logits: Tensor) -> float:
    total, count = logits.new_zeros((), dtype=torch.float64), 0
    for span in tables.spans(logits):
        labels, rows = graph.labels[nodes[span]], logits[span]
        # A class that only test nodes have is always answered wrongly, and has no loss.
        if labels.ndim == 1 and not (known := labels < rows.shape[1]).all():
            labels, rows = labels[known], tables.rows_at(rows, np.flatnonzero(known))
        total += node_losses(rows, send(labels, rows.device)).sum(dtype=torch.float64)
        count += len(labels)
    return float(total) / count if count else math.nan


def _roc_auc(graph: Graph, nodes: Array, table: Tensor) -> float | None:
    """Rank by logits, since probabilities near 1 round to ties."""
    if not graph.multi_label and table.shape[1] != 2:
        return None
    logits = tables.moved(table, tables.HOST).numpy()
    columns: Iterable[tuple[Array, Array]]
    if graph.multi_label:
        columns = ((graph.labels[nodes, k] > 0, logits[:, k]) for k in range(logits.shape[1]))
    elif (labels := graph.labels[nodes]).max() <= 1:
        columns = [(labels > 0, logits[:, 1].astype(np.float64) - logits[:, 0])]
    else:
        return None
    areas = [_area(positive, scores) for positive, scores in columns if 0 < positive.sum() < len(positive)]
    return float(np.mean(areas)) if areas else None


def _area(positive: Array, scores: Array) -> float:
    """Return the share of (positive, negative) pairs that are in order. A tie counts half."""
    positives, negatives = np.sort(scores[positive]), np.sort(scores[~positive])
    below = negatives.searchsorted(positives, "left").sum() + negatives.searchsorted(positives, "right").sum()
    return float(below / (2 * len(positives) * len(negatives)))


def majority(graph: Graph) -> list[int]:
    """Return the classes of the commonest answer among the training nodes: one, or a whole set of labels."""
    labels = graph.labels[graph.splits["train"]]
    if not graph.multi_label:
        return [int(np.bincount(labels).argmax())]
    packed = np.packbits(labels > 0, axis=1)
    rows = np.ascontiguousarray(packed).view(f"V{packed.shape[1]}")[:, 0]
    _, first, counts = np.unique(rows, return_index=True, return_counts=True)
    return np.flatnonzero(labels[first[counts.argmax()]]).tolist()


def score_groups(
    graph: Graph, groups: Mapping[str, tuple[Array, Tensor]], commonest: Sequence[int]
) -> dict[str, Any]:
    """Return scores as `metrics.json` holds them, for named sets of labelled nodes with their logits."""
    scores: dict[str, Any] = {}
    sizes, per_class = {}, {}
    baseline: dict[str, Any] = {"prediction": "|".join(graph.classes[number] for number in commonest)}
    for name, (nodes, logits) in groups.items():
        scores[name], sizes[name] = evaluate(graph, nodes, logits).scores(), len(nodes)
        baseline[name] = _counts_of_always(graph, nodes, commonest).scores()
        per_class[name] = _class_rows(_counts(graph, nodes, logits), graph.classes)
    return scores | {"nodes": sizes, "majority": baseline, "per_class": per_class}


def _counts_of_always(graph: Graph, nodes: Array, classes: Sequence[int]) -> ClassCounts:
    shape = graph.labels.shape[1:]
    answer = np.isin(np.arange(shape[0]), classes) if graph.multi_label else classes[0]
    answers = np.broadcast_to(np.asarray(answer, graph.labels.dtype), (len(nodes), *shape))
    return _counted(graph, nodes, answers.__getitem__, pieces(len(nodes), math.prod(shape)))


def _class_rows(counts: ClassCounts, names: Sequence[str]) -> list[dict[str, Any]]:
    columns = {
        "nodes": counts.actual.tolist(),
        "predicted": counts.predicted.tolist(),
        "precision": counts.precision.tolist(),
        "recall": counts.recall.tolist(),
        "f1": counts.f1.tolist(),
    }
    return [{"class": names[k]} | {key: values[k] for key, values in columns.items()} for k in counts.present]
