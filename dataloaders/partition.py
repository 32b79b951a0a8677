"""Partitions with few cut edges (METIS; Karypis and Kumar 1998).

METIS is given small groups of nodes and their strongest links. That cuts about as few edges, several times
sooner, and in memory that follows the nodes and not the edges. Where pymetis is not installed, parts are
grown from the same groups.
"""

import numpy as np
import scipy.sparse

from gtrain.arrays import Array
from gtrain.dataloaders.cache import Arrays, cached, has_metis
from gtrain.dataloaders.coarsening import both_ways, coarsened, propagate
from gtrain.dataloaders.growing import grow_parts
from gtrain.dataloaders.sampler import Task
from gtrain.graph.graph import Graph
from gtrain.memory import limit

_SLACK = 1.1  # how far above the average a part may grow by taking nodes from its neighbours
_BYTES_A_NODE = 64  # at most: where every node is a group of its own
_METIS_BYTES_AN_EDGE, _MOST_METIS_BYTES = 128, 128 << 20


def task_parts(task: Task, parts: int, output_weight: int = 1) -> list[Array]:
    """Return at most `parts` node sets, none empty, that hold each node once. They are kept on disk."""

    def make() -> Arrays:
        graph = task.graph
        for_metis = min(_METIS_BYTES_AN_EDGE * graph.num_edges, _MOST_METIS_BYTES)
        limit.need(_BYTES_A_NODE * graph.num_nodes + for_metis, "Partitioning the graph")
        weights = np.ones(graph.num_nodes, np.int32)
        weights[task.nodes] = output_weight
        return dict(zip(("nodes", "cuts"), grouped(partition(graph, parts, weights)), strict=True))

    def load() -> list[Array]:
        weighted = None if output_weight == 1 else [output_weight, task.nodes]
        key = {"parts": parts, "graph": task.graph.structure_key, "weights": weighted}
        arrays = cached(key, make)
        return np.split(arrays["nodes"], arrays["cuts"])

    return task.memo((task_parts, parts, output_weight), load)


def grouped(numbers: Array) -> tuple[Array, Array]:
    """Return the positions of the numbers from the least up, and where to cut those between numbers."""
    narrow = numbers.astype(np.min_scalar_type(numbers.max()))  # up to 16 bits, numpy sorts in linear time
    order = np.argsort(narrow, kind="stable").astype(np.int32)
    return order, np.flatnonzero(np.diff(narrow[order])) + 1


def partition(graph: Graph, parts: int, weights: Array) -> Array:
    """Return each node's part. The parts' sums of `weights` (int32) are about equal."""
    if parts >= graph.num_nodes:
        return np.arange(graph.num_nodes, dtype=np.int32)
    # A node nearly as heavy as a part would leave METIS an empty half to bisect, and it would say so.
    while weights.max() > (heaviest := max(1, int(weights.sum()) // (4 * parts))):
        weights = np.minimum(weights, heaviest)
    edges = both_ways(graph)
    group, of_groups, links = coarsened(edges, weights, parts)
    part = (_metis if has_metis() else grow_parts)(links, parts, of_groups)[group]
    loads = np.bincount(part, weights, parts).astype(np.int64)
    propagate(*edges, weights, part, loads, int(weights.sum() / parts * _SLACK))
    return part


def _metis(edges: scipy.sparse.csr_array, parts: int, weights: Array) -> Array:
    """METIS corrupts memory unless `edges` is symmetric, with no loops."""
    import pymetis

    indptr, indices, of_edges, of_nodes = (
        array.astype(pymetis.zero_copy_dtype())
        for array in (edges.indptr, edges.indices, edges.data, weights)
    )
    found = pymetis.part_graph(
        parts,
        pymetis.CSRAdjacency(indptr, indices),
        vweights=of_nodes,
        eweights=of_edges,
        recursive=True,
        options=pymetis.Options(seed=0),  # one seed for all runs, which so share the cached partition
    )
    return np.asarray(found.vertex_part, np.int32)
