"""What is predicted: each kind of label, with its loss, its scores and its output columns."""

from collections.abc import Mapping
from typing import Any

from gtrain.arrays import Array
from gtrain.labels.kind import LabelKind
from gtrain.labels.multi import MultiLabel
from gtrain.labels.single import SingleLabel


def kind_of(labels: Array, classes: tuple[str, ...]) -> LabelKind:
    """Return the kind of the labels that a reader made."""
    return MultiLabel(classes) if labels.ndim == 2 else SingleLabel(classes)


def kind_in(summary: Mapping[str, Any]) -> type[LabelKind]:
    """Return the kind that a graph's summary names, as `inspect` and `report.json` give it."""
    return MultiLabel if summary["multi_label"] else SingleLabel
