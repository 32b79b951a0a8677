"""What the report needs of the graph and the logits, since it is drawn from the run folder alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gtrain.arrays import Array
from gtrain.graph.graph import Graph
from gtrain.memory import tables

_MATRIX_CLASSES = 50
_MISTAKES = 10
_CONFIDENCE_BINS = 10


def report_details(graph: Graph, nodes: Array, logits: Tensor) -> dict[str, Any]:
    """Describe the graph, and the answers of the labelled `nodes` among all `logits`, in a bounded size."""
    kind = graph.examples.kind
    details: dict[str, Any] = {
        "graph": {
            "nodes": graph.num_nodes,
            "edges": graph.num_edges,
            "node_types": len(graph.node_types),
            "relations": sum(not relation.reverse for relation in graph.relations),
            **kind.summary(),
            "splits": {name: len(members) for name, members in graph.splits.items()},
        }
    }
    if not len(nodes):
        return details
    parts = []
    for span in tables.spans(logits, len(nodes)):
        rows = tables.rows_at(logits, nodes[span])
        answers = kind.decide(rows).cpu().numpy()
        right = kind.is_right(answers, graph.labels[nodes[span]])
        parts.append((right, kind.confidence(rows).cpu().numpy(), kind.class_numbers(answers)))
    rights, confidences, classes = zip(*parts, strict=True)
    right = np.concatenate(rights)
    details["degrees"] = _by_degree(graph.indptr[nodes + 1] - graph.indptr[nodes], right)
    details["confidence"] = _by_confidence(np.concatenate(confidences), right)
    if (labels := kind.class_numbers(graph.labels)) is not None:
        labels, answers = labels[nodes], np.concatenate(classes)
        details["confusion"] = _confusion(labels, answers, graph.classes)
        details["mistakes"] = _mistakes(labels, answers, graph.classes)
    return details


def _by_confidence(confidence: Array, right: Array) -> list[dict[str, float]]:
    """Return the mean confidence and the right answers in each tenth of confidence that has nodes."""
    confidence = confidence.astype(np.float64)
    bins = np.minimum(confidence * _CONFIDENCE_BINS, _CONFIDENCE_BINS - 1).astype(np.int8)
    return [
        {
            "least": number / _CONFIDENCE_BINS,
            "most": (number + 1) / _CONFIDENCE_BINS,
            "nodes": int((within := bins == number).sum()),
            "confidence": float(confidence[within].mean()),
            "right": int(right[within].sum()),
        }
        for number in np.unique(bins).tolist()
    ]


def _by_degree(degrees: Array, right: Array) -> list[dict[str, int]]:
    """Count in the ranges 0, 1, 2-3, 4-7 and so on, each narrowed to the degrees that it holds."""
    ranges = np.frexp(degrees)[1]
    return [
        {
            "least": int(degrees[within].min()),
            "most": int(degrees[within].max()),
            "nodes": int(within.sum()),
            "right": int(right[within].sum()),
        }
        for within in (ranges == number for number in np.unique(ranges))
    ]


def _confusion(labels: Array, answers: Array, names: Sequence[str]) -> dict[str, Any]:
    """Count pairs of the largest classes. The `others` share a last row and column."""
    present, sizes = np.union1d(labels, answers), np.bincount(labels, minlength=len(names))
    kept = np.sort(present[np.argsort(-sizes[present], kind="stable")[:_MATRIX_CLASSES]])
    places = np.full(len(names), len(kept))
    places[kept] = np.arange(len(kept))
    side = len(kept) + (len(present) > len(kept))
    counts = np.bincount(places[labels] * side + places[answers], minlength=side * side).reshape(side, side)
    return {
        "classes": [names[k] for k in kept],
        "others": len(present) - len(kept),
        "counts": counts.tolist(),
    }


def _mistakes(labels: Array, answers: Array, names: Sequence[str]) -> list[dict[str, Any]]:
    pairs, counts = np.unique((labels * len(names) + answers)[labels != answers], return_counts=True)
    truths, given = np.divmod(pairs, len(names))
    return [
        {"class": names[truths[k]], "prediction": names[given[k]], "nodes": int(counts[k])}
        for k in np.argsort(-counts, kind="stable")[:_MISTAKES]
    ]
