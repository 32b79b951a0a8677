"""Output nodes into batches, the closest first (Gasteiger et al. 2022)."""

from typing import Any

import numpy as np

from gtrain.arrays import Array
from gtrain.dataloaders.partition import grouped
from gtrain.kernels.jit import kernel
from gtrain.kernels.sparse import SparseMatrix
from gtrain.memory import limit, spill

_UNLIMITED = 1 << 60
_BYTES_A_NODE, _BYTES_AN_OUTPUT = 5, 112
_HIGHEST = (1 << 31) - 1
# A forest over the rows. NEXT links a group's rows in a ring; the later columns hold for a group's root.
# NODES is never below the group's distinct nodes. REFUSED is the least NODES of a group that did not fit in.
_PARENT, _NEXT, _OUTPUTS, _NODES, _REFUSED = range(5)


def merge_closest(
    outputs: Array, scores: SparseMatrix, most_outputs: int | None, most_nodes: int | None
) -> list[Array]:
    """Return batches as rows of `scores`, which has a row for each of `outputs` that includes that node.

    Two outputs are as close as the sum of their scores for each other.
    """
    limit.need(_BYTES_A_NODE * scores.columns + _BYTES_AN_OUTPUT * len(outputs), "Merging the output nodes")
    rows = np.full(scores.columns, -1, np.int32)
    rows[outputs] = own = np.arange(len(outputs))
    ones = np.ones(len(own), np.int64)
    forest = np.column_stack([own, own, ones, np.diff(scores.indptr), _UNLIMITED * ones])
    caps = min(most_outputs or _UNLIMITED, _UNLIMITED), min(most_nodes or _UNLIMITED, _UNLIMITED)
    sets = scores.indptr, scores.indices, np.zeros(scores.columns, np.bool_)
    closeness = spill.zeros(len(scores.values), np.float32)
    _add_both_ways(outputs, rows, scores.values, sets, closeness)
    ranks = closeness.view(np.int32)  # they sort as the floats do, which are positive
    keys = spill.zeros(len(ranks), np.int64)
    keys = keys[: _list_pairs(rows, ranks, sets, keys)]
    keys.sort()  # in place, which a sort of positions would not be
    _join_pairs(forest, keys, rows, ranks, caps, sets)
    del keys, ranks, closeness
    roots = np.flatnonzero(forest[:, _PARENT] == own)
    roots = roots[np.argsort(-forest[roots, _OUTPUTS], kind="stable")]
    return np.split(*grouped(_pack(forest, roots, -(-len(outputs) // caps[0]), caps, sets)))


@kernel
def _add_both_ways(outputs: Array, rows: Array, scores: Array, sets: tuple[Array, ...], sums: Array) -> None:
    indptr, nodes, _ = sets
    for row in range(len(outputs)):
        for entry in range(indptr[row], indptr[row + 1]):
            sums[entry] = scores[entry]
            other = rows[nodes[entry]]
            if other >= 0:
                for back in range(indptr[other], indptr[other + 1]):
                    if nodes[back] == outputs[row]:
                        sums[entry] += scores[back]
                        break


@kernel
def _list_pairs(rows: Array, ranks: Array, sets: tuple[Array, ...], keys: Array) -> int:
    """Write a key for each score between two outputs, and count them. Keys sort by falling score."""
    indptr, nodes, _ = sets
    count = 0
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            if 0 <= rows[nodes[entry]] != row:
                keys[count] = (_HIGHEST - np.int64(ranks[entry])) << 31 | row
                count += 1
    return count


@kernel
def _join_pairs(
    forest: Array, keys: Array, rows: Array, ranks: Array, caps: tuple[int, int], sets: tuple[Array, ...]
) -> None:
    indptr, nodes, _ = sets
    for i, key in enumerate(keys):
        if i and key == keys[i - 1]:  # a row's equal scores are all taken at its first key
            continue
        rank, row = _HIGHEST - (key >> 31), key & _HIGHEST
        for entry in range(indptr[row], indptr[row + 1]):
            if ranks[entry] == rank and rows[nodes[entry]] >= 0:
                a, b = _root(forest, row), _root(forest, np.int64(rows[nodes[entry]]))
                if forest[a, _NODES] < forest[b, _NODES]:
                    a, b = b, a
                if a != b:
                    _join(forest, a, b, caps, sets)


@kernel
def _pack(forest: Array, roots: Array, count: int, caps: tuple[int, int], sets: tuple[Array, ...]) -> Array:
    """Return each row's batch. A group after the first `count` joins the smallest batch, or starts one."""
    batches, column = roots.copy(), _OUTPUTS if caps[1] == _UNLIMITED else _NODES
    for root in roots[count:]:
        smallest = batches[0]
        for batch in batches[:count]:
            smallest = batch if forest[batch, column] < forest[smallest, column] else smallest
        if not _join(forest, smallest, root, caps, sets):
            batches[count] = root
            count += 1
    numbers = np.empty(len(forest), np.int64)
    for row in range(len(forest)):
        numbers[row] = _root(forest, row)
    return numbers


@kernel
def _root(forest: Array, row: Any) -> int:
    while forest[row, _PARENT] != row:
        forest[row, _PARENT] = forest[forest[row, _PARENT], _PARENT]
        row = forest[row, _PARENT]
    return row


@kernel
def _join(forest: Array, a: int, b: int, caps: tuple[int, int], sets: tuple[Array, ...]) -> bool:
    """Merge group `b` into `a` if the caps allow. Nodes are counted only where their sum is over the cap."""
    outputs, nodes = forest[a, _OUTPUTS] + forest[b, _OUTPUTS], forest[a, _NODES] + forest[b, _NODES]
    if outputs > caps[0] or forest[b, _NODES] >= forest[a, _REFUSED]:
        return False
    if nodes > caps[1]:
        nodes = _flip(forest, a, sets, np.bool_(True)) + _flip(forest, b, sets, np.bool_(True))
        forest[a, _NODES] = _flip(forest, a, sets, np.bool_(False))
        _flip(forest, b, sets, np.bool_(False))
        if nodes > caps[1]:
            forest[a, _REFUSED] = forest[b, _NODES]
            return False
    forest[a, _NEXT], forest[b, _NEXT] = forest[b, _NEXT], forest[a, _NEXT]
    forest[b, _PARENT], forest[a, _OUTPUTS], forest[a, _NODES] = a, outputs, nodes
    return True


@kernel
def _flip(forest: Array, row: int, sets: tuple[Array, ...], mark: np.bool_) -> int:
    """Set the marks of a group's nodes, and count those that changed."""
    indptr, nodes, marks = sets
    changed = 0
    for _ in range(forest[row, _OUTPUTS]):
        for entry in range(indptr[row], indptr[row + 1]):
            changed += marks[nodes[entry]] != mark
            marks[nodes[entry]] = mark
        row = forest[row, _NEXT]
    return changed
