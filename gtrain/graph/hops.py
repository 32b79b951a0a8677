"""Per-hop edges into blocks."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gtrain.arrays import Array
from gtrain.graph.block import Block
from gtrain.graph.graph import Graph
from gtrain.kernels.cpu.floats import prefetch
from gtrain.kernels.jit import NO_INDEX, kernel
from gtrain.kernels.sparse import row_entries

_LOOK_AHEAD = 64  # edges
_local = threading.local()


@contextmanager
def node_scratch(graph: Graph) -> Iterator[Array]:
    """Lend this thread's int32 array of -1, one a node. A kernel that marks it must clear its marks.

    After an error it may still hold marks, so it is dropped: inference goes on after a failed allocation.
    """
    scratch = vars(_local).pop("scratch", NO_INDEX)
    if len(scratch) < graph.num_nodes:
        scratch = np.full(graph.num_nodes, -1, np.int32)
    yield scratch
    _local.scratch = scratch


def hop_block(
    graph: Graph, destinations: Array, indptr: Array, edges: Array, scale: Array | None = None
) -> Block:
    """Return the block of `edges` (positions in the graph's CSR, rising in each row) into `destinations`."""
    with node_scratch(graph) as places:
        nodes, indices = _number_sources(graph.indices, destinations, edges, places)
    return Block(graph, nodes, indptr, indices, edges if graph.has_edge_data else None, scale)


def full_block(graph: Graph, destinations: Array) -> Block:
    """Return the block of every edge into `destinations`."""
    return hop_block(graph, destinations, *row_entries(graph.indptr, destinations))


def thinned_block(
    graph: Graph, destinations: Array, indptr: Array, edges: Array, keep: Array, scale: Array | None = None
) -> Block:
    """Return `hop_block` of the edges where `keep` is true. `scale` has a weight for each kept edge."""
    kept = np.flatnonzero(keep)
    return hop_block(graph, destinations, np.searchsorted(kept, indptr), edges[kept], scale)


@kernel
def first_from(values: Array, low: int, high: int, least: int) -> int:
    """Return the first position in [low, high) of rising `values` that holds `least` or more, else `high`."""
    while low < high:
        middle = (low + high) >> 1
        if values[middle] < least:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _number_sources(sources: Array, destinations: Array, edges: Array, places: Array) -> tuple[Array, Array]:
    count, last = len(destinations), len(edges) - 1  # unsigned positions need no wrap-around check
    nodes = np.empty(min(len(places), count + len(edges)) + 1, np.int32)
    for place in range(count):
        nodes[place] = destinations[place]
        places[np.uint32(destinations[place])] = place
    indices = np.empty(len(edges), np.int32)
    for i in range(len(edges)):  # apart from the next loop, so that its cache misses overlap
        prefetch(sources, edges[np.uint64(min(i + _LOOK_AHEAD, last))])
        indices[i] = sources[np.uint64(edges[i])]
    for i in range(len(edges)):  # no branch: whether a node is new cannot be predicted
        prefetch(places, np.int64(indices[np.uint64(min(i + _LOOK_AHEAD, last))]))
        node = np.uint32(indices[i])
        known = np.int64(places[node])
        is_new = known >> 63  # all ones, or none
        places[node] = indices[i] = known + ((count + 1) & is_new)
        nodes[np.uint64(count)] = node
        count -= int(is_new)
    for place in range(count):
        places[np.uint32(nodes[place])] = -1
    return nodes[:count].copy(), indices
