"""The structure that exact inference reads: whole rows of the graph, listed on all threads."""

from functools import cached_property

import numpy as np
import torch

from gtrain.arrays import Array
from gtrain.graph.block import Block
from gtrain.graph.graph import Graph
from gtrain.kernels.cpu.floats import prefetch
from gtrain.kernels.cpu.threads import over_rows
from gtrain.kernels.jit import kernel
from gtrain.kernels.sparse import SparseMatrix, row_entries
from gtrain.memory import buffers

_WORK_OF_AN_EDGE = 8
_ROWS_AHEAD = 6


class _Listed(Block):
    """A block in which each edge has a source of its own."""

    @cached_property
    def mean(self) -> SparseMatrix:
        if self.graph.plain_weights is not None:
            return super().mean
        values = buffers.empty((self.num_edges,), torch.float32).numpy()
        over_rows(_equal_shares, self.num_destinations, _WORK_OF_AN_EDGE * len(values), self.indptr, values)
        return SparseMatrix(self.indptr, self.indices, values, self.num_sources)


def listed_block(graph: Graph, destinations: Array) -> Block:
    """Return the block of every edge into `destinations`, in which each edge has a source of its own.

    Finding the distinct sources is serial, and gains nothing for kernels that read rows where they lie.
    """
    indptr, count = running_edges(graph.indptr, destinations), len(destinations)
    nodes, indices = _integers(count + indptr[-1]), _integers(indptr[-1])
    work = _WORK_OF_AN_EDGE * len(nodes)
    over_rows(_list_sources, count, work, graph.indptr, graph.indices, destinations, indptr, nodes, indices)
    edges = row_entries(graph.indptr, destinations)[1] if graph.has_edge_data else None
    return _Listed(graph, nodes, indptr, indices, edges)


def looked_up(values: Array, places: Array) -> Array:
    """Return `values[places]`, of int32."""
    out = _integers(len(places))
    over_rows(_look_up, len(places), _WORK_OF_AN_EDGE * len(places), values, places, out)
    return out


def with_neighbours(graph: Graph, marked: Array) -> Array:
    """Return a mask of the `marked` nodes and the sources of their edges."""
    reached = marked.copy()
    if not marked.all():
        over_rows(_mark_sources, len(marked), graph.num_edges, graph.indptr, graph.indices, marked, reached)
    return reached


def _integers(count: int) -> Array:
    return buffers.empty((int(count),), torch.int32).numpy()


@kernel
def edges_into(indptr: Array, marked: Array) -> int:
    count = 0
    for node in range(len(marked)):
        count += (indptr[node + 1] - indptr[node]) if marked[node] else 0
    return count


@kernel
def running_edges(indptr: Array, nodes: Array) -> Array:
    """Return the number of edges into the first 0, 1, ... of `nodes`."""
    counts = np.zeros(len(nodes) + 1, np.int64)
    for i in range(len(nodes)):
        counts[i + 1] = counts[i] + indptr[nodes[i] + 1] - indptr[nodes[i]]
    return counts


@kernel
def _list_sources(
    start: int,
    stop: int,
    graph_indptr: Array,
    sources: Array,
    destinations: Array,
    indptr: Array,
    nodes: Array,
    indices: Array,
) -> None:
    count = len(destinations)
    for row in range(start, stop):
        soon = graph_indptr[destinations[min(row + _ROWS_AHEAD, stop - 1)]]
        prefetch(sources, soon)
        prefetch(sources, soon + 16)
        nodes[row] = destinations[row]
        first, place = np.uint64(graph_indptr[destinations[row]]), np.uint64(count + indptr[row])
        for i in range(np.uint64(indptr[row + 1] - indptr[row])):
            nodes[place + i] = sources[first + i]
    for edge in range(np.uint64(indptr[start]), np.uint64(indptr[stop])):
        indices[edge] = np.uint64(count) + edge


@kernel
def _equal_shares(start: int, stop: int, indptr: Array, values: Array) -> None:
    for row in range(start, stop):
        values[indptr[row] : indptr[row + 1]] = np.float32(1 / max(1, indptr[row + 1] - indptr[row]))


@kernel
def _look_up(start: int, stop: int, values: Array, places: Array, out: Array) -> None:
    for i in range(np.uint64(start), np.uint64(stop)):
        out[i] = values[np.uint32(places[i])]


@kernel
def _mark_sources(
    start: int, stop: int, indptr: Array, sources: Array, marked: Array, reached: Array
) -> None:
    for node in range(start, stop):
        if marked[node]:
            for source in sources[indptr[node] : indptr[node + 1]]:
                if not reached[source]:  # a write would take the cache line from the other threads
                    reached[source] = True
