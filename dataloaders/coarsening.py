"""A graph's nodes gathered into groups, with the strongest links between them: a small stand-in for it.

Its size follows from the graph alone, never from the free memory, so that partitions repeat.
"""

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from gtrain.arrays import Array
from gtrain.dataloaders.pagerank import best_first
from gtrain.graph.graph import Graph
from gtrain.kernels.jit import kernel
from gtrain.memory import spill

Edges = tuple[Array, Array]  # a CSR in which each edge has a partner that runs the other way

_GROUPS_A_PART = 8  # at least, so that the parts can still be balanced
_MOST_GROUPS, _MOST_GROUPS_A_PART = 1 << 16, 64  # whichever allows more
_MOST_LINKS, _LEAST_LINKS_A_GROUP = 1 << 19, 8
_ROUNDS = 3


def both_ways(graph: Graph) -> Edges:
    if not graph.directed:
        return graph.indptr, graph.indices
    sources = spill.zeros(2 * graph.num_edges, np.int32)
    return _add_reverses(graph.indptr, graph.indices, sources), sources


def coarsened(edges: Edges, weights: Array, parts: int) -> tuple[Array, Array, scipy.sparse.csr_array]:
    """Return each node's group, the groups' loads, and the symmetric counts of edges between groups."""
    heaviest = int(weights.sum() / parts / _GROUPS_A_PART)
    group, loads = np.arange(len(weights), dtype=np.int32), weights.astype(np.int64)
    propagate(*edges, weights, group, loads, heaviest)
    group, loads = (np.cumsum(loads > 0, dtype=np.int32) - 1)[group], loads[loads > 0]
    while len(loads) > max(_MOST_GROUPS, _MOST_GROUPS_A_PART * parts):
        merged = _merged(_links(edges, group, len(loads), 1), loads, heaviest)
        group, loads = merged[group], np.bincount(merged, loads).astype(np.int64)
    links = _links(edges, group, len(loads), max(_LEAST_LINKS_A_GROUP, _MOST_LINKS // len(loads)))
    return group, loads, links.maximum(links.T)


def _merged(favourites: scipy.sparse.csr_array, loads: Array, heaviest: int) -> Array:
    """Return a new group for each group: at most half as many, and about 16 more a part.

    Propagation leaves many small groups along chains, round full hubs and where there are no edges.
    """
    family = connected_components(favourites, directed=False)[1]
    family[np.diff(favourites.indptr) == 0] = -1
    return _fill_bins(np.argsort(family, kind="stable"), family, loads, heaviest)


def _links(edges: Edges, group: Array, count: int, most: int) -> scipy.sparse.csr_array:
    """Return, for each group, the number of its edges to the `most` others with which it has the most."""
    indptr, indices, times = _strongest(*edges, group, count, min(most, count))
    return scipy.sparse.csr_array((times, indices, indptr), (count, count))


@kernel
def propagate(indptr: Array, sources: Array, weights: Array, labels: Array, loads: Array, most: int) -> None:
    """Move each node to the commonest label among its neighbours, of those whose load has room for it."""
    votes = np.zeros(len(loads), np.int32)
    for _ in range(_ROUNDS):
        for node in range(len(labels)):
            for source in sources[indptr[node] : indptr[node + 1]]:
                votes[labels[source]] += source != node
            best = labels[node]
            lead = votes[best]
            for source in sources[indptr[node] : indptr[node + 1]]:
                label = labels[source]
                if votes[label] > lead and loads[label] + weights[node] <= most:
                    best, lead = label, votes[label]
                votes[label] = 0
            loads[labels[node]] -= weights[node]
            loads[best] += weights[node]
            labels[node] = best


@kernel
def _strongest(indptr: Array, sources: Array, group: Array, count: int, most: int) -> tuple[Array, ...]:
    last, before = np.zeros(count, np.int32), np.empty(len(group), np.int32)  # lists of nodes, from 1
    for node in range(len(group)):
        before[node], last[group[node]] = last[group[node]], node + 1
    votes, met, found = np.zeros(count, np.int32), np.empty(count + 1, np.int32), np.empty(count, np.float32)
    starts = np.zeros(count + 1, np.int64)
    others, times = np.empty(count * most, np.int32), np.empty(count * most, np.float32)
    for own in range(count):
        node, reached, votes[own] = last[own] - 1, 0, 1  # so that a group never meets itself
        while node >= 0:
            for source in sources[indptr[node] : indptr[node + 1]]:
                met[reached] = other = group[source]
                reached += votes[other] == 0
                votes[other] += other != own
            node = before[node] - 1
        for i in range(reached):
            found[i], votes[met[i]] = votes[met[i]], 0
        best_first(met[:reached], found[:reached], most)
        starts[own + 1], votes[own] = starts[own] + min(reached, most), 0
        for i in range(min(reached, most)):
            others[starts[own] + i], times[starts[own] + i] = met[i], found[i]
    return starts, others[: starts[-1]], times[: starts[-1]]


@kernel
def _fill_bins(order: Array, family: Array, loads: Array, most: int) -> Array:
    bins, number, load = np.zeros(len(order), np.int32), 0, loads[order[0]]
    for i in range(1, len(order)):
        if family[order[i]] != family[order[i - 1]] or load + loads[order[i]] > most:
            number, load = number + 1, 0
        bins[order[i]], load = number, load + loads[order[i]]
    return bins


@kernel
def _add_reverses(indptr: Array, indices: Array, sources: Array) -> Array:
    """Fill `sources` with each node's neighbours in both directions, and return their row pointers."""
    starts = np.zeros(len(indptr) + 1, np.int64)  # one place late, until the rows are filled
    for source in indices:
        starts[source + 2] += 1
    for node in range(len(indptr) - 1):
        starts[node + 2] += starts[node + 1] + indptr[node + 1] - indptr[node]
    for node in range(len(indptr) - 1):
        for source in indices[indptr[node] : indptr[node + 1]]:
            sources[starts[node + 1]] = source
            starts[node + 1] += 1
            sources[starts[source + 1]] = node
            starts[source + 1] += 1
    return starts[:-1]
