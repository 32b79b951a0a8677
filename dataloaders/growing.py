"""Partitions without METIS, by greedy graph growing (after Karypis and Kumar 1998)."""

import heapq

import numpy as np
import scipy.sparse

from gtrain.arrays import Array
from gtrain.kernels.jit import kernel

_ROUNDS = 8
_SLACK = 1.05  # how far from the average a part's load may move while its border is refined


def grow_parts(edges: scipy.sparse.csr_array, parts: int, weights: Array) -> Array:
    """Return each node's part. `edges` is symmetric, with no loops."""
    csr = edges.indptr.astype(np.int64), edges.indices.astype(np.int64), edges.data.astype(np.float64)
    weights = weights.astype(np.int64)
    part = _grow(csr, edges.sum(axis=1, dtype=np.float64), weights, parts)
    _refine(csr, weights, part, np.bincount(part, weights, parts), weights.sum() / parts)
    return part


@kernel
def _grow(csr: tuple[Array, ...], degrees: Array, weights: Array, parts: int) -> Array:
    """Fill one part after another, each time with the node that has the largest share of its edges in it."""
    indptr, others, links = csr
    part, left, first_free = np.full(len(weights), -1, np.int32), weights.sum(), 0
    inside, counted_for = np.zeros(len(weights)), np.full(len(weights), -1)
    border = [(0.0, np.int64(0))]
    for number in range(parts):
        share, load = left / (parts - number), 0
        border = border[:1]  # a part starts where the last one stopped, which leaves few islands
        while left:
            while len(border) and part[border[0][1]] >= 0:
                heapq.heappop(border)
            while part[first_free] >= 0:
                first_free += 1
            node = border[0][1] if len(border) else first_free
            if load and load + weights[node] / 2 > share:
                break
            part[node], load, left = number, load + weights[node], left - weights[node]
            for edge in range(indptr[node], indptr[node + 1]):
                other = others[edge]
                if part[other] < 0:
                    inside[other] = links[edge] + (inside[other] if counted_for[other] == number else 0)
                    counted_for[other] = number
                    heapq.heappush(border, (-inside[other] / degrees[other], other))
    return part


@kernel
def _refine(csr: tuple[Array, ...], weights: Array, part: Array, loads: Array, average: float) -> None:
    """Move each node to the part that it has most edges to, where both parts' loads allow."""
    indptr, others, links = csr
    votes = np.zeros(len(loads))
    for _ in range(_ROUNDS):
        for node in range(len(part)):
            own = best = part[node]
            if loads[own] - weights[node] < average / _SLACK:
                continue
            for edge in range(indptr[node], indptr[node + 1]):
                votes[part[others[edge]]] += links[edge]
            lead = votes[own]
            for edge in range(indptr[node], indptr[node + 1]):
                label = part[others[edge]]
                if votes[label] > lead and loads[label] + weights[node] <= average * _SLACK:
                    best, lead = label, votes[label]
                votes[label] = 0
            loads[own] -= weights[node]
            loads[best] += weights[node]
            part[node] = best
