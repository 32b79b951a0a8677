"""Personalised PageRank by pushing residuals (Andersen, Chung and Lang 2006).

The walk runs against the edges, towards the nodes whose messages reach its start.
"""

import threading
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from gtrain.arrays import Array
from gtrain.dataloaders.cache import Arrays, cached
from gtrain.dataloaders.feed import in_order
from gtrain.dataloaders.sampler import Task
from gtrain.graph.graph import Graph
from gtrain.graph.subgraph import distinct, enlarged
from gtrain.kernels.jit import NO_VALUES, kernel
from gtrain.kernels.sparse import SparseMatrix
from gtrain.memory import limit
from gtrain.memory.chunks import converted, joined

# Within these bounds a push always loses mass in float32, so pushing ends.
Restart = Annotated[float, Field(ge=1e-3, lt=1)]
Tolerance = Annotated[float, Field(ge=1e-12)]
TOP, RESTART, EPS = 16, 0.25, 2e-4  # the settings of Gasteiger et al. 2022 for ogbn-arxiv

_STARTS_A_JOB = 4096
_BYTES_A_NODE = 24  # of each thread, at most
_SEEN = np.float32(1e-30)  # the least residual of a node that has been met; 0 marks the others


def pagerank(
    graph: Graph, nodes: Array, top: int | Array, restart: float, eps: float, indptr: Array | None = None
) -> SparseMatrix:
    """Return a row for each of `nodes`: the node itself, and the `top` others of the highest score.

    With `indptr`, a row is for a set of nodes, and sums their scores. Pushing stops when each node's
    residual is below `eps` times its degree.
    """
    indptr = np.arange(len(nodes) + 1) if indptr is None else indptr
    sizes = [np.zeros(1, np.int64)]

    def pairs() -> Iterator[Array]:
        for counts, indices, values in _jobs(
            graph, indptr, nodes, np.full(len(indptr) - 1, top), restart, eps
        ):
            sizes.append(counts)
            yield np.column_stack([indices, values.view(np.int32)]).ravel()

    found = joined(pairs())
    indices, values = converted(found[::2], np.int32), converted(found[1::2].view(np.float32), np.float32)
    return SparseMatrix(np.cumsum(np.concatenate(sizes)), indices, values, graph.num_nodes)


def _jobs(
    graph: Graph, indptr: Array, nodes: Array, tops: Array, restart: float, eps: float
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield what `_rank` gives for one stretch of rows after another, on as many threads as have room."""
    count = graph.num_nodes
    tops = tops.astype(np.int64)
    local = threading.local()
    csr = graph.indptr, graph.indices, NO_VALUES if graph.plain_weights is None else graph.plain_weights
    limit.need((_BYTES_A_NODE + 4) * count, "PageRank")
    # At most 1, a start node's residual: a node is then due exactly while it is at or over its limit.
    limits = np.minimum(eps * np.maximum(np.diff(graph.indptr), 1), 1).astype(np.float32)

    def job(first: int, stop: int) -> tuple[Array, Array, Array]:
        if not vars(local):  # once a thread: clearing it for each job would cost nodes times jobs
            local.scratch = *np.zeros((3, count), np.float32), np.empty((3, count + 1), np.int32)
        return _rank(csr, limits, indptr[first : stop + 1], nodes, tops[first:stop], restart, local.scratch)

    cuts = distinct(np.append(np.searchsorted(indptr, range(0, len(nodes), _STARTS_A_JOB)), len(tops)))
    threads = max(1, min(torch.get_num_threads(), limit.room() // (2 * _BYTES_A_NODE * count)))
    # Python's threads rather than torch's, which do not survive a fork.
    yield from in_order(lambda stretch: job(*stretch), pairwise(cuts), threads)


def task_pagerank(task: Task, top: int, restart: float, eps: float) -> SparseMatrix:
    """Return `pagerank` of the task's nodes, computed once and kept on disk."""

    def make() -> Arrays:
        matrix = pagerank(task.graph, task.nodes, min(top, task.graph.num_nodes), restart, eps)
        return {"indptr": matrix.indptr, "indices": matrix.indices, "values": matrix.values}

    def load() -> SparseMatrix:
        key = {"pagerank": [top, restart, eps], "graph": task.graph.structure_key, "nodes": task.nodes}
        return SparseMatrix(**cached(key, make), columns=task.graph.num_nodes)

    return task.memo((pagerank, top, restart, eps), load)


def rows_for(task: Task, scores: SparseMatrix, outputs: Array) -> SparseMatrix:
    return scores.take(np.searchsorted(task.nodes, outputs).astype(np.int32))


@kernel
def _rank(
    csr: tuple[Array, ...],
    limits: Array,
    indptr: Array,
    starts: Array,
    tops: Array,
    restart: float,
    scratch: tuple[Array, ...],
) -> tuple[Array, Array, Array]:
    """`scratch` comes with no residuals or scores, and is left so."""
    residuals, scores, found, lists = scratch
    sizes, met, end = np.empty(len(tops), np.int64), lists[0], 0
    nodes, values = np.empty(0, np.int32), np.empty(0, np.float32)
    for row in range(len(tops)):
        own = starts[indptr[row] : indptr[row + 1]]
        reached = _push(csr, limits, own, np.float32(restart), residuals, scores, lists)
        for i in range(reached):  # a residual's first share is certain, and lets hubs be chosen too
            found[i] = scores[met[i]] + np.float32(restart) * residuals[met[i]]
            scores[met[i]] = residuals[met[i]] = 0
        best_first(met[len(own) : reached], found[len(own) : reached], tops[row])
        sizes[row] = min(reached, len(own) + tops[row])
        if end + sizes[row] > len(nodes):
            nodes, values = enlarged(nodes, end + sizes[row]), enlarged(values, end + sizes[row])
        for i in range(sizes[row]):
            nodes[end + i], values[end + i] = met[i], found[i]
        end += sizes[row]
    return sizes, nodes[:end], values[:end]


@kernel
def _push(
    csr: tuple[Array, ...],
    limits: Array,
    starts: Array,
    restart: Any,
    residuals: Array,
    scores: Array,
    lists: Array,
) -> int:
    """Push in rounds until no residual reaches its limit. List the nodes met in `lists[0]`; count them."""
    indptr, sources, weights = csr
    met, due, due_next = lists[0], lists[1], lists[2]
    for i, node in enumerate(starts):
        met[i] = due[i] = node
        residuals[node] = 1
    reached = waiting = len(starts)
    while waiting:
        pushing, waiting = waiting, 0
        for node in due[:pushing]:
            mass, low, high = residuals[node], indptr[node], indptr[node + 1]
            residuals[node] = _SEEN
            scores[node] += restart * mass
            total = np.float32(0 if len(weights) else high - low)
            for weight in weights[low:high]:
                total += weight
            each = (mass - restart * mass) / total
            for edge in range(np.uint64(low), np.uint64(high)):  # no branch that depends on a residual
                source = np.uint32(sources[edge])
                before = residuals[source]
                after = before + max(each * weights[edge] if len(weights) else each, _SEEN)
                residuals[source] = after
                met[np.uint64(reached)] = due_next[np.uint64(waiting)] = source
                reached += before == 0
                waiting += (before < limits[source]) & (after >= limits[source])
        due, due_next = due_next, due
    return reached


@kernel
def best_first(nodes: Array, scores: Array, top: int) -> None:
    """Overwrite the first `top` entries with the highest, kept as a heap whose root is the lowest of them."""
    if 0 < top < len(nodes):
        for i in range(top // 2 - 1, -1, -1):
            _sink(nodes, scores, top, i, nodes[i], scores[i])
        for i in range(top, len(nodes)):
            if scores[i] > scores[0]:
                _sink(nodes, scores, top, np.int64(0), nodes[i], scores[i])


@kernel
def _sink(nodes: Array, scores: Array, size: int, place: Any, node: int, score: float) -> None:
    while 2 * place + 1 < size:
        left, right = 2 * place + 1, min(2 * place + 2, size - 1)
        child = right if scores[right] < scores[left] else left
        if scores[child] >= score:
            break
        nodes[place], scores[place], place = nodes[child], scores[child], child
    nodes[place], scores[place] = node, score
