"""How often an edge stays within a class."""

from typing import NamedTuple

import numpy as np

from gtrain.arrays import Array
from gtrain.graph.graph import Graph
from gtrain.kernels.jit import kernel
from gtrain.memory import spill


class Homophily(NamedTuple):
    """The share of edges whose two ends have the same class."""

    edges: int  # that it is measured on
    share: float
    adjusted: float | None  # 0 by chance (Platonov et al. 2023); None where all ends have one class


def homophily(graph: Graph, among: Array | None = None) -> Homophily | None:
    """Measure the edges between the labelled nodes `among` these, or all. No other label is read."""
    if (classes := graph.examples.kind.class_numbers(graph.labels)) is None:
        return None
    labels, ends = spill.zeros(graph.num_nodes, np.int32), np.zeros(len(graph.classes), np.int64)
    labels[:] = -1
    nodes = slice(graph.target.count) if among is None else among
    labels[nodes] = classes[nodes]
    alike = _count(graph.indptr, graph.indices, labels, ends)
    if not (edges := int(ends.sum()) // 2):
        return None
    share, chance = alike / edges, float(np.square(ends / ends.sum()).sum())
    return Homophily(edges, share, (share - chance) / (1 - chance) if chance < 1 else None)


@kernel
def _count(indptr: Array, indices: Array, labels: Array, ends: Array) -> int:
    alike = 0
    for row in range(len(labels)):
        own = labels[row]
        if own >= 0:
            for source in indices[indptr[row] : indptr[row + 1]]:
                other = labels[source]
                if other >= 0 and source != row:
                    alike += own == other
                    ends[own] += 1
                    ends[other] += 1
    return alike
