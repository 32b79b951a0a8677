"""Scores of logits against labels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from gtrain.arrays import Array
from gtrain.errors import InputError
from gtrain.graph.graph import Graph
from gtrain.memory import tables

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


def check_finite(logits: Tensor) -> None:
    if logits.numel() and not all(math.isfinite(end) for end in logits.aminmax()):  # NaN spreads to both
        raise FloatingPointError("The model's outputs are not finite. Lower train.lr, or scale the features.")


def evaluate(graph: Graph, nodes: Array, logits: Tensor, seconds: float = 0.0) -> Evaluation:
    """Score `logits`, which has a row for each of `nodes`. A node that is listed twice counts once."""
    if (nodes[1:] > nodes[:-1]).all():
        rows: Array = np.arange(len(nodes), dtype=np.int32)
    else:
        rows = np.unique(nodes, return_index=True)[1]
    if not len(rows := rows[graph.labelled[nodes[rows]]]):
        raise InputError("None of the nodes to score has a label.")
    scored = logits.detach().float()
    if not np.array_equal(rows, np.arange(len(nodes))):
        nodes, scored = nodes[rows], tables.taken(scored, rows)
    check_finite(scored)
    scores = graph.examples.kind.scores(graph.labels, nodes, scored)
    return Evaluation(**scores, count=len(nodes), seconds=seconds, logits=logits)


@dataclass(frozen=True, eq=False)
class ValidationScores:
    """Gives the score `monitor` of logits for the labelled `nodes`, signed so that more is better."""

    graph: Graph
    nodes: Array
    monitor: str

    def __call__(self, logits: Tensor) -> float:
        return self.graph.examples.kind.merit(self.monitor, self.graph.labels, self.nodes, logits)

    def sample(self, most: int = _ENOUGH_TO_CHOOSE) -> "ValidationScores":
        """Return the same for at most so many of the nodes, the same ones each time."""
        return replace(self, nodes=np.sort(np.random.default_rng(0).permutation(self.nodes)[:most]))


def score_groups(graph: Graph, groups: Mapping[str, tuple[Array, Tensor]], majority: Array) -> dict[str, Any]:
    """Return scores as `metrics.json` holds them, for named sets of labelled nodes with their logits."""
    scores: dict[str, Any] = {name: evaluate(graph, *group).scores() for name, group in groups.items()}
    scores["nodes"] = {name: len(nodes) for name, (nodes, _) in groups.items()}
    return scores | graph.examples.kind.breakdown(graph.labels, groups, majority)
