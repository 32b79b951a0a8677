"""The training loss of each node: cross-entropy or the user's own, with smoothing and weights."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gtrain.arrays import Array
from gtrain.errors import InputError, unknown
from gtrain.graph.graph import Graph
from gtrain.memory.transfer import send
from gtrain.training import plugins
from gtrain.training.config import TrainConfig


class Objective:
    def __init__(self, config: TrainConfig, graph: Graph, nodes: Array) -> None:
        """`nodes` are the training nodes, whose labels alone decide the class weights."""
        self.own = None if config.loss is None else plugins.load(config.loss, "train.loss")
        self._smoothing, self._of_classes, self._of_positives = config.label_smoothing, None, None
        if config.class_weights is None:
            return
        labels = graph.labels[nodes[graph.labelled[nodes]]]
        if not graph.multi_label:
            self._of_classes = _class_weights(config.class_weights, graph, labels)
        elif self.own is None:
            self._of_positives = _positive_weights(config.class_weights, graph, labels)
        else:
            raise InputError("With several labels a node, train.loss must apply train.class_weights itself.")

    def total(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        """Return the weighted sum of the nodes' losses. `weights` are the sampler's."""
        if self._of_classes is not None:
            self._of_classes = send(self._of_classes, labels.device)
            of_classes = self._of_classes[labels]
            weights = of_classes if weights is None else weights * of_classes
        losses = self._cross_entropy(logits, labels) if self.own is None else self.own(logits, labels)
        if not isinstance(losses, Tensor) or losses.shape not in ((), (len(labels),)):
            found = f"the shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
            raise InputError(f"train.loss must return a tensor of {len(labels)} losses, not {found}.")
        if losses.ndim == 0 and weights is not None:
            raise InputError(
                "train.loss returned one number, but the nodes have weights. "
                "Return a loss for each node, as reduction='none' does."
            )
        losses = losses.expand(len(labels))  # one number is taken for their mean
        return (losses if weights is None else losses * weights).sum()

    def _cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        if labels.ndim == 1:
            return functional.cross_entropy(logits, labels, reduction="none", label_smoothing=self._smoothing)
        targets = labels.float() * (1 - self._smoothing) + self._smoothing / 2
        if self._of_positives is not None:
            self._of_positives = send(self._of_positives, labels.device)
        return functional.binary_cross_entropy_with_logits(
            logits, targets, reduction="none", pos_weight=self._of_positives
        ).mean(dim=1)


def _class_weights(given: str | dict[str, float], graph: Graph, labels: Array) -> Tensor:
    """They average 1 over the training nodes, so that the loss keeps its scale."""
    counts = np.bincount(labels, minlength=len(graph.classes))
    weights = 1 / np.maximum(counts, 1) if isinstance(given, str) else _by_name(given, graph)
    if not (total := weights @ counts) and len(labels):
        raise InputError("train.class_weights gives every training node the weight 0. Raise one.")
    return torch.tensor(weights * len(labels) / (total or 1), dtype=torch.float32)


def _positive_weights(given: str | dict[str, float], graph: Graph, labels: Array) -> Tensor:
    having = np.count_nonzero(labels, axis=0)
    balanced = np.maximum(len(labels) - having, 1) / np.maximum(having, 1)
    return torch.tensor(balanced if isinstance(given, str) else _by_name(given, graph), dtype=torch.float32)


def _by_name(given: dict[str, float], graph: Graph) -> Array:
    for name in given:
        if name not in graph.classes:
            raise unknown("class in train.class_weights:", name, graph.classes)
    return np.array([given.get(name, 1.0) for name in graph.classes])
