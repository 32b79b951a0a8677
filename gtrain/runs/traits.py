"""What the defaults look at in a graph. No test label is read."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gtrain.arrays import Array
from gtrain.graph.graph import Graph
from gtrain.graph.homophily import homophily
from gtrain.kernels.sparse import SparseMatrix
from gtrain.models.label_inputs import training_features

_LEAST_EDGES = 20  # fewer say nothing about homophily
_LEAST_WORDS, _DENSEST = 8, 0.2


@dataclass(frozen=True, eq=False)
class Traits:
    """Figures of a graph, each worked out when a rule first asks for it."""

    graph: Graph

    @property
    def train(self) -> Array:
        return self.graph.splits["train"]

    @cached_property
    def class_counts(self) -> Array:
        """Training nodes of each class that has any."""
        counts = self.graph.examples.kind.class_counts(self.graph.labels[self.train])
        return counts[counts > 0]

    @property
    def labels_a_class(self) -> float:
        return len(self.train) / max(1, len(self.class_counts))

    @property
    def majority_share(self) -> float:
        return float(self.class_counts.max(initial=0) / len(self.train))

    @property
    def labelled_share(self) -> float:
        """Training nodes, as a share of the target nodes."""
        return len(self.train) / self.graph.target.count

    @cached_property
    def has_words(self) -> bool:
        """Whether the features look like bags of words: mostly zeros, none negative, and many to a node."""
        if (rows := training_features(self.graph)) is None or not len(rows):
            return False
        values = rows.table.values if isinstance(rows.table, SparseMatrix) else rows.dense().numpy()
        words = np.count_nonzero(values) / len(rows)
        return bool(_LEAST_WORDS <= words <= _DENSEST * rows.width and values.min() >= 0)

    @cached_property
    def homophily(self) -> float | None:
        """Adjusted homophily of training and validation nodes: 0 by chance."""
        found = homophily(self.graph, np.concatenate([self.train, self.graph.splits["val"]]))
        return found.adjusted if found and found.edges >= _LEAST_EDGES else None
