"""What is predicted, and what follows from the labels and the split."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gtrain.arrays import Array
from gtrain.labels.kind import LabelKind


@dataclass(frozen=True, eq=False)
class Examples:
    """Rows of a node, its label and its split. Row `i` is target node `i`."""

    kind: LabelKind
    labels: Array
    splits: Mapping[str, Array]  # the rows of each
    trained_outputs: int | None = None  # set where the graph is lined up with a trained model

    @cached_property
    def labelled(self) -> Array:
        """For each row, whether its label is known."""
        return self.kind.known(self.labels)

    @cached_property
    def num_outputs(self) -> int:
        """How many logits a node has. A class that only test nodes have gets none."""
        if self.trained_outputs is not None:
            return self.trained_outputs
        outside_test = np.ones(len(self.labels), bool)
        outside_test[self.splits["test"]] = False
        return self.kind.count_outputs(self.labels, outside_test)

    @cached_property
    def majority(self) -> Array:
        """The answer of the majority baseline, from the training labels."""
        return self.kind.majority(self.labels[self.splits["train"]])

    def labels_of(self, rows: Array) -> Array:
        """Return the labels with all but those of `rows` unknown, so that no other reaches a device."""
        labels = np.full_like(self.labels, self.kind.unknown)
        labels[rows] = self.labels[rows]
        return labels

    @cached_property
    def training_labels(self) -> Array:
        return self.labels_of(self.splits["train"])

    @cached_property
    def _training_mask(self) -> Array:
        mask = np.zeros(len(self.labels) + 1, bool)  # the last stands for the nodes of other types
        mask[self.splits["train"]] = True
        return mask

    def is_training(self, nodes: Array) -> Array:
        """Tell for each of `nodes`, which may be of any type, whether it is in the training split."""
        return self._training_mask.take(nodes, mode="clip")

    def shown(self, nodes: Array, hidden: Array | None) -> Array:
        """Return the places in `nodes` of the training nodes that are not in `hidden`, which is sorted."""
        places = np.flatnonzero(self.is_training(nodes))
        if hidden is None or not len(hidden):
            return places
        training = nodes[places]  # `np.isin` would sort `hidden` again for every chunk
        return places[hidden.take(np.searchsorted(hidden, training), mode="clip") != training]
