"""Edges that arrive in runs and in any order, gathered on a spill arena into one list a relation."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gtrain.arrays import Array
from gtrain.graph.build.raw import Edges
from gtrain.memory.arena import SpillArena, grown
from gtrain.memory.chunks import pieces

Key = tuple[str, str, str]  # a relation's name, and the node types that it leaves and reaches


class _Run(NamedTuple):
    bins: Array
    sizes: Array  # how many of the edges, which are sorted by bin, each has
    arrays: list[Array]  # sources, destinations and maybe weights


class EdgeBins:
    def __init__(self) -> None:
        self._bins, self._sizes = dict[Key, int](), np.zeros(0, np.int64)
        self._weighted = set[int]()
        self._arena, self._runs = SpillArena(), deque[_Run]()

    def add(
        self, keys: Sequence[Key | None], codes: Array, src: Array, dst: Array, weight: Array | None
    ) -> None:
        """`codes` has each edge's place among the keys, or -1 to leave it out. No edge has a key of None."""
        bins = np.array(
            [self._bins.setdefault(key, len(self._bins)) if key else -1 for key in keys], np.int64
        )
        order = np.flatnonzero(codes >= 0)
        order = order[np.argsort(codes[order], kind="stable")]
        sizes = np.bincount(codes[order], minlength=len(keys))
        arrays = [src.astype(np.int32, copy=False), dst.astype(np.int32, copy=False)]
        if weight is not None:
            arrays.append(weight)
            self._weighted.update(bins.tolist())
        put, bins, sizes = self._arena.put, bins[sizes > 0], sizes[sizes > 0]
        self._sizes = grown(self._sizes, len(self._bins))
        self._sizes[bins] += sizes
        self._runs.append(_Run(put(bins), put(sizes), [put(array[order]) for array in arrays]))

    def edges(self, numbers: Mapping[str, Array] | None = None) -> list[Edges]:
        """Return a list for each key, in the order of their coming. `numbers` renumbers some node types."""
        starts = np.append(0, np.cumsum(self._sizes))
        src, dst, weight = self._gathered(starts)
        lists = []
        for key, number in self._bins.items():
            own = slice(starts[number], starts[number + 1])
            for ends, node_type in zip((src[own], dst[own]), key[1:], strict=True):
                if numbers and node_type in numbers:
                    for run in pieces(len(ends)):
                        ends[run] = numbers[node_type][ends[run]]
            lists.append(Edges(src[own], dst[own], weight[own] if number in self._weighted else None, *key))
        return lists

    def _gathered(self, starts: Array) -> list[Array]:
        arena, free, self._arena = SpillArena(), starts[:-1].copy(), SpillArena()
        wholes = [arena.zeros(starts[-1], np.int32), arena.zeros(starts[-1], np.int32)]
        wholes.append(arena.zeros(starts[-1] if self._weighted else 0, np.float32))
        wholes[-1].fill(1)  # for a table without weights, of a relation that has them in another
        while self._runs:
            bins, sizes, arrays = self._runs.popleft()
            places = np.repeat(free[bins] - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
            free[bins] += sizes
            for whole, array in zip(wholes, arrays, strict=False):
                whole[places] = array
        return wholes
