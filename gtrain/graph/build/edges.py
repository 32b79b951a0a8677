"""Edge lists into one CSR: repeats merged, and the other direction added where it is missing.

Each list, and each turned round, is sorted into a run of one work array. The runs are then merged into rows.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gtrain.memory import scratch
from gtrain.memory import spill
from gtrain.memory.limit import fits
from gtrain.errors import InputError
from gtrain.graph.graph import Relation
from gtrain.memory.chunks import accumulate
from gtrain.memory.chunks import row_pieces
from gtrain.graph.build.sorting import HALF
from gtrain.graph.build.sorting import LOWER
from gtrain.graph.build.sorting import sort_into
from gtrain.kernels.jit import NO_INDEX
from gtrain.kernels.jit import NO_VALUES
from gtrain.arrays import Array
from gtrain.kernels.jit import kernel

_PIECES_AT_ONCE = 16  # of rows that all relations write into, before the next rows are touched


@dataclass(frozen=True, eq=False)
class EdgeList:
    """One relation's checked edges, between nodes that are numbered within their types."""

    relation: Relation
    src: Array
    dst: Array
    weight: Array | None


class Adjacency(NamedTuple):
    relations: tuple[Relation, ...]
    indptr: Array
    indices: Array
    edge_relations: Array | None
    edge_weights: Array | None


class _Joined(NamedTuple):
    """A relation of the graph, whose edges are those of either run."""

    relation: Relation
    run: slice
    more: slice = slice(0, 0)


class _Runs:
    """The work array. With one for all relations, thousands of them cost no more than one."""

    def __init__(self, size: int, weighted: bool, type_starts: Array) -> None:
        self.keys = spill.zeros(size, np.int64)
        self.weights = spill.zeros(size, np.float32) if weighted else NO_VALUES
        self.weighted, self.type_starts, self._used = weighted, type_starts, 0

    def add(self, edges: EdgeList) -> slice:
        start, rows = self._used, int(np.diff(self.type_starts)[edges.relation.dst])
        self._used += sort_into(
            self.keys[start:], self.weights[start:], edges.src, edges.dst, edges.weight, rows
        )
        run = slice(start, self._used)
        if edges.weight is None:
            self.weights[run] = 1
        elif np.isinf(self.weights[run].max(initial=0)):
            raise InputError(
                "The weights of a repeated edge add up to more than fp32 holds. Scale them down."
            )
        return run

    def add_turned(self, relation: Relation, run: slice) -> slice:
        src, dst = self.keys[run].view(np.int32).reshape(-1, 2).T
        return self.add(EdgeList(_reverse(relation), dst, src, self.weights[run] if self.weighted else None))

    def digest(self, relation: Relation, run: slice) -> object:
        """Return what is equal for runs with the same edges."""
        keys = self.keys[run]
        return (relation.src, relation.dst, hashlib.sha256(keys.data).digest()) if len(keys) else None


def join_edges(
    lists: Sequence[EdgeList], type_starts: Array, *, directed: bool, like: Sequence[Relation] | None = None
) -> Adjacency:
    plain = len(lists) == 1 and len(type_starts) == 2
    size = sum(len(edges.src) for edges in lists) * (1 if directed else 2)
    weighted = any(edges.weight is not None for edges in lists)
    _check_scratch(size, weighted, typed=not plain)
    runs = _Runs(size, weighted, type_starts)
    joined = [_Joined(edges.relation, runs.add(edges)) for edges in lists]
    if not directed:
        joined = [given._replace(more=runs.add_turned(given.relation, given.run)) for given in joined]
        if not plain:
            joined = _with_reverses(joined, runs) if like is None else list(_reversed_like(joined, like))
    return _rows(joined, runs, larger=plain)


def _check_scratch(edges: int, weighted: bool, *, typed: bool) -> None:
    """Each array that is made later checks for itself, but a refusal is better before the sorting."""
    work, rows = edges * (8 + 4 * weighted), edges * 4 * (1 + weighted + typed)
    if not fits(work):
        scratch.check_scratch(work + (0 if fits(rows) else rows), "Sorting the edges")


def _reverse(relation: Relation) -> Relation:
    return Relation(relation.name, relation.dst, relation.src, reverse=True)


def _with_reverses(both_ways: Sequence[_Joined], runs: _Runs) -> list[_Joined]:
    """A relation that is symmetric, or whose inverse is given, needs no reverse."""
    digests = [runs.digest(relation, run) for relation, run, _ in both_ways]
    names = dict(zip(digests, (given.relation.name for given in both_ways), strict=True))
    given, missing = [], []
    for (relation, run, turned), own in zip(both_ways, digests, strict=True):
        digest = runs.digest(_reverse(relation), turned)
        inverse = relation.name if digest == own else names.get(digest)
        given.append(_Joined(replace(relation, inverse=inverse), run))
        if inverse is None:
            missing.append(_Joined(_reverse(relation), turned))
    return given + missing


def _reversed_like(both_ways: Sequence[_Joined], like: Sequence[Relation]) -> Iterator[_Joined]:
    """Add the reverses that another graph has, whether or not these edges happen to be symmetric."""
    given = {joined.relation: joined for joined in both_ways}
    for relation in like:
        other = given.get(Relation(relation.inverse or relation.name, relation.dst, relation.src))
        if relation.reverse and other:
            yield _Joined(relation, other.more)
        elif relation.inverse and other:
            yield _Joined(relation, given[relation].run, other.more)
        else:
            yield _Joined(relation, given[relation].run)


def _rows(joined: Sequence[_Joined], runs: _Runs, *, larger: bool) -> Adjacency:
    """An edge in both runs of a relation has the `larger` weight, or else that of the first."""
    starts = runs.type_starts
    cursors = np.array(
        [(a.start, a.stop, b.start, b.stop, starts[r.src], starts[r.dst]) for r, a, b in joined], np.int64
    ).reshape(-1, 6)
    # Row v is counted at v + 2. Summed, v + 1 has its start, which moves on to its end as it is written.
    indptr = spill.zeros(starts[-1] + 2, np.int64)
    _write(
        runs.keys,
        NO_VALUES,
        cursors.copy(),
        int(starts[-1]),
        indptr[2:],
        NO_INDEX,
        NO_INDEX,
        NO_VALUES,
        larger,
    )
    accumulate(indptr)
    indices = spill.zeros(indptr[-1], np.int32)
    relations = spill.zeros(len(indices), np.int32) if len(joined) > 1 else NO_INDEX
    weights = spill.zeros(len(indices), np.float32) if runs.weighted else NO_VALUES
    for rows in row_pieces(indptr[1:], _PIECES_AT_ONCE):
        _write(runs.keys, runs.weights, cursors, rows.stop, indptr[1:], indices, relations, weights, larger)
    edge_data = relations if len(joined) > 1 else None, weights if runs.weighted else None
    return Adjacency(tuple(each.relation for each in joined), indptr[:-1], indices, *edge_data)


@kernel
def _write(
    keys: Array,
    values: Array,
    cursors: Array,
    stop: int,
    free: Array,
    indices: Array,
    relations: Array,
    weights: Array,
    larger: bool,
) -> None:
    """Move the cursors up to the row `stop`, and `free` on by each edge. Arrays that are empty stay so."""
    for number in range(len(cursors)):
        one, one_end, two, two_end, first_src, first_dst = cursors[number]
        limit = stop - first_dst << HALF
        while True:
            first = keys[one] if one < one_end else limit
            second = keys[two] if two < two_end else limit
            key = min(first, second)
            if key >= limit:
                break
            row = first_dst + (key >> HALF)
            position = free[row]
            free[row] = position + 1
            if len(indices):
                indices[position] = first_src + (key & LOWER)
            if len(relations):
                relations[position] = number
            if len(weights):
                is_second = second < first or (larger and second == first and values[two] > values[one])
                weights[position] = values[two if is_second else one]
            one += first == key
            two += second == key
        cursors[number, 0], cursors[number, 2] = one, two
