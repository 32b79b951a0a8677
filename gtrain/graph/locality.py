"""An order of the nodes in which neighbours lie close. The graph keeps its numbers: tables take the order.

A few rounds of label propagation (Raghavan et al. 2007) find small communities, which are laid side by side.
"""

from collections.abc import Iterable
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np

from gtrain.arrays import Array
from gtrain.graph.graph import Graph
from gtrain.kernels.cpu.threads import over_rows
from gtrain.kernels.jit import kernel

_CACHE_BYTES = 24 << 20  # a smaller table is read as fast in any order
_FLOATS_OF_A_VOTE = 32  # a vote costs about as much as the order saves on reading this many floats
_ROUNDS, _SLABS, _VOTERS = 3, 8, 32
_NAME_BITS = 27  # of a label; larger graphs share names, which only puts two communities in one place
_NODES_AT_ONCE, _TALLIES = 64, 1 << 12
_NEAR = 1 << 12
_SAMPLED_EDGES = 4096
_LEAST_GAIN = 0.1

_orders: WeakKeyDictionary[Graph, Array | None] = WeakKeyDictionary()


def order_if_it_pays(graph: Graph, reads: Iterable[tuple[int, int]]) -> Array | None:
    """Return the order, or None, for work that reads so many (edges, floats an edge) from tables of nodes.

    Its cost is counted even once it is known, so that no result depends on what ran before.
    """
    floats = sum(edges * width for edges, width in reads if 4 * width * graph.num_nodes > _CACHE_BYTES)
    if floats <= _FLOATS_OF_A_VOTE * _ROUNDS * min(graph.num_edges, _VOTERS * graph.num_nodes):
        return None
    if graph not in _orders:
        order = community_order(graph)
        gain = _near_share(graph, places_of(order)) - _near_share(graph, None)
        _orders[graph] = order if gain >= _LEAST_GAIN else None
    return _orders[graph]


def community_order(graph: Graph) -> Array:
    """Return all nodes, as int32. The order depends on the edges alone, not on the number of threads."""
    count = graph.num_nodes
    labels = _first_labels(graph.indptr)
    for turn in range(_ROUNDS):
        # Slabs see the ones before them, which halves the rounds. In the first round, one label would flood.
        for start, stop in pairwise(np.linspace(0, count, 1 + (_SLABS if turn else 1)).astype(int)):
            indptr, chosen = graph.indptr[start : stop + 1], labels[start:stop].copy()
            over_rows(_vote, len(chosen), _VOTERS * len(chosen), indptr, graph.indices, labels, chosen, turn)
            labels[start:stop] = chosen
    keys = labels.astype(np.uint64)
    keys <<= 32
    keys |= np.arange(count, dtype=np.uint32)
    keys.sort()
    return keys.astype(np.int32)


def places_of(nodes: Array) -> Array:
    """Return where each of the distinct `nodes` stands among them. Other entries mean nothing."""
    places = np.empty(nodes.max() + 1, np.int32)
    places[nodes] = np.arange(len(nodes), dtype=np.int32)
    return places


def _near_share(graph: Graph, places: Array | None) -> float:
    edges = np.random.default_rng(0).integers(graph.num_edges, size=_SAMPLED_EDGES)
    ends = np.stack([graph.indices[edges], np.searchsorted(graph.indptr, edges, side="right") - 1])
    source, destination = ends if places is None else places[ends]
    return float(np.mean(np.abs(source - destination) < _NEAR))


@kernel
def _first_labels(indptr: Array) -> Array:
    """Start each node with a label of its own, led by its degree, so that ties go to the same hub."""
    labels = np.empty(len(indptr) - 1, np.uint32)
    for node in range(len(labels)):
        size = min(int(2 * np.log2(np.float32(indptr[node + 1] - indptr[node] + 1))), 31)
        labels[node] = size << _NAME_BITS | node % (1 << _NAME_BITS)
    return labels


@kernel
def _vote(
    start: int, stop: int, indptr: Array, sources: Array, labels: Array, chosen: Array, turn: int
) -> None:
    """Give each row the commonest label among some of its neighbours, others in each `turn`."""
    tallies, votes = np.zeros(_TALLIES, np.uint8), np.empty((_NODES_AT_ONCE, _VOTERS), np.uint32)
    for first in range(start, stop, _NODES_AT_ONCE):
        rows = range(first, min(first + _NODES_AT_ONCE, stop))
        for row in rows:  # apart from the next loop, so that the cache misses overlap
            degree = indptr[row + 1] - indptr[row]
            edge = np.uint64(indptr[row] + max(0, degree - _VOTERS) * turn // (_ROUNDS - 1))
            for i in range(np.uint64(min(degree, _VOTERS))):
                votes[row - first, i] = labels[np.uint32(sources[edge + i])]
        for row in rows:
            count, lead = (
                np.uint64(min(indptr[row + 1] - indptr[row], _VOTERS)),
                1 << 32 | np.int64(chosen[row]),
            )
            for i in range(count):
                label = np.int64(votes[row - first, i])
                tallies[label & _TALLIES - 1] += 1
                lead = max(lead, np.int64(tallies[label & _TALLIES - 1]) << 32 | label)
            for i in range(count):
                tallies[np.int64(votes[row - first, i]) & _TALLIES - 1] = 0
            chosen[row] = lead & 0xFFFFFFFF
