"""The order of an epoch's batches, by the distance between their labels (Gasteiger et al. 2022)."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from gtrain.arrays import Array
from gtrain.graph.graph import Graph

Order = Literal["random", "tour", "weighted"]
_MOST_SWEEPS = 8


class RoundTrip(list[Any]):
    """A fixed, cyclic plan. An epoch that is cut short goes on where the last one ended."""

    def from_step(self, step: int) -> list[Any]:
        return self[step % len(self) :] + self[: step % len(self)]


class Distances:
    """Symmetric KL divergences between batches' labels. No label is read but those of the output nodes."""

    def __init__(self, graph: Graph, outputs: Sequence[Array]) -> None:
        labels = (graph.labels[nodes[graph.labelled[nodes]]] for nodes in outputs)
        counts = np.stack([graph.examples.kind.class_counts(some) for some in labels])
        counts = counts[:, counts.any(axis=0)] + 1.0  # one more of each class keeps the divergence finite
        self._shares = counts / counts.sum(axis=1, keepdims=True)
        self._logs = np.log(self._shares)

    def __len__(self) -> int:
        return len(self._shares)

    def between(self, first: Array, second: Array) -> Array:
        gaps = self._shares[first] - self._shares[second]
        return (gaps * (self._logs[first] - self._logs[second])).sum(axis=-1)


def weighted(distances: Distances, rng: np.random.Generator) -> Array:
    """Return every batch once, each drawn in proportion to its distance from the one before."""
    order = rng.permutation(len(distances))
    for i in range(1, len(order)):
        chances = distances.between(order[i - 1], order[i:])
        if chances.sum() > 0:
            j = i + int(rng.choice(len(chances), p=chances / chances.sum()))
            order[[i, j]] = order[[j, i]]
    return order


def tour(distances: Distances, rng: np.random.Generator) -> Array:
    """Return a long round trip: farthest batch next, and then reversals for as long as they lengthen it."""
    order = rng.permutation(len(distances))
    for i in range(1, len(order)):
        j = i + int(distances.between(order[i - 1], order[i:]).argmax())
        order[[i, j]] = order[[j, i]]
    for _ in range(_MOST_SWEEPS):
        if not sum(_reverse_best(distances, order, start) for start in range(1, len(order) - 1)):
            break
    return order


def _reverse_best(distances: Distances, order: Array, start: int) -> bool:
    """Reverse the stretch from `start` that gains most, if any gains (2-opt)."""
    before, first = order[start - 1], order[start]
    lasts, afters = order[start:], np.append(order[start + 1 :], order[0])
    gains = distances.between(before, lasts) + distances.between(first, afters)
    gains -= distances.between(before, first) + distances.between(lasts, afters)
    if gains.max() <= 1e-9:
        return False
    stop = start + gains.argmax() + 1
    order[start:stop] = order[start:stop][::-1].copy()
    return True
