"""Three counts a class, from which every score of decided answers follows."""

from dataclasses import dataclass

import numpy as np

from gtrain.arrays import Array


@dataclass(frozen=True, eq=False)
class ClassCounts:
    actual: Array  # for each class, the nodes that have it
    predicted: Array  # the nodes that were given it
    hits: Array  # the nodes that have it and were given it
    nodes: int
    right: int  # the nodes whose whole answer is right
    multi_label: bool

    @classmethod
    def of(cls, labels: Array, answers: Array, width: int) -> "ClassCounts":
        right = is_right(labels, answers)
        if labels.ndim == 2:
            counts = [np.count_nonzero(marks, axis=0) for marks in (labels, answers, labels & answers)]
        else:
            counts = [np.bincount(classes, minlength=width) for classes in (labels, answers, labels[right])]
        actual, predicted, hits = counts
        return cls(actual, predicted, hits, len(labels), int(right.sum()), labels.ndim == 2)

    def __add__(self, other: "ClassCounts") -> "ClassCounts":
        counts = self.actual + other.actual, self.predicted + other.predicted, self.hits + other.hits
        return ClassCounts(*counts, self.nodes + other.nodes, self.right + other.right, self.multi_label)

    @property
    def present(self) -> Array:
        """The classes that macro-F1 averages over, as in scikit-learn."""
        return np.flatnonzero((self.actual + self.predicted > 0) | self.multi_label)

    @property
    def precision(self) -> Array:
        return _share(self.hits, self.predicted)

    @property
    def recall(self) -> Array:
        return _share(self.hits, self.actual)

    @property
    def f1(self) -> Array:
        return _share(2 * self.hits, self.actual + self.predicted)

    def scores(self) -> dict[str, float]:
        return {
            "accuracy": self.right / self.nodes,
            "balanced_accuracy": self._balanced_accuracy(),
            "macro_f1": float(self.f1[self.present].mean()),
            "micro_f1": float(_share(2 * self.hits.sum(), self.actual.sum() + self.predicted.sum())),
        }

    def _balanced_accuracy(self) -> float:
        if not self.multi_label:
            return float(self.recall[self.actual > 0].mean())
        without = self.nodes - self.actual
        recall_without = _share(without - (self.predicted - self.hits), without)
        return float(((self.recall + recall_without) / (np.sign(self.actual) + np.sign(without))).mean())


def is_right(labels: Array, answers: Array) -> Array:
    return (labels == answers).reshape(len(labels), -1).all(axis=1)


def _share(part: Array, whole: Array) -> Array:
    return part / np.maximum(whole, 1)
