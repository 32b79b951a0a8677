"""Layer-dependent importance sampling (LADIES; Zou et al. 2019)."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from gtrain.arrays import Array
from gtrain.dataloaders.sampler import Sample, Sampler, Task, expand, filled, settled
from gtrain.graph.block import Block, row_shares
from gtrain.graph.graph import Graph
from gtrain.graph.hops import hop_block, thinned_block
from gtrain.kernels.jit import NO_VALUES, kernel
from gtrain.kernels.sparse import row_entries
from gtrain.settings import Count

_NODES_AN_OUTPUT = 4


class LadiesSampler(Sampler):
    """Each layer draws a fixed number of nodes among the neighbours of the layer above."""

    batch_size: Count = 1024
    """Output nodes a batch."""
    layer_size: Count | None = None
    """Nodes that each layer adds. Unset: 4 times `batch_size`."""

    def resolved(self, graph: Graph, hops: int) -> Self:
        return filled(self, layer_size=_NODES_AN_OUTPUT * self.batch_size)

    def plan(self, task: Task, rng: np.random.Generator) -> Sequence[Any]:
        return task.batches(self.batch_size, rng)

    def sample(self, task: Task, item: Any, rng: np.random.Generator) -> Sample:
        return expand(
            item, task.hops, lambda _, nodes: _draw(task.graph, nodes, settled(self.layer_size), rng)
        )


def _draw(graph: Graph, destinations: Array, size: int, rng: np.random.Generator) -> Block:
    indptr, edges = row_entries(graph.indptr, destinations)
    whole, given = hop_block(graph, destinations, indptr, edges), len(destinations)
    if whole.num_sources - given <= size:
        return whole
    importance = _importance(whole)
    # The destinations are computed in any case, so their edges come free.
    weights = np.concatenate([np.ones(given), inverse_chances(importance[given:], size, rng)])
    keep = (weights > 0)[whole.indices]
    block = thinned_block(graph, destinations, indptr, edges, keep)
    # The paper's row normalisation: a row's weights add up to its degree.
    degrees = np.repeat(np.diff(indptr).astype(np.float32), np.diff(block.indptr))
    scale = row_shares(block.indptr, weights[whole.indices[keep]].astype(np.float32)) * degrees
    return Block(graph, block.nodes, block.indptr, block.indices, block.edges, scale)


def _importance(block: Block) -> Array:
    """Return the squared norm of each column of the normalised adjacency, without forming that."""
    weights, (incoming, outgoing) = block.graph.plain_weights, block.graph.loop_degrees
    weights = NO_VALUES if weights is None else weights[block.edges]
    of_rows = 1 / incoming[block.destinations]
    return _squares(block.indptr, block.indices, weights, of_rows, block.num_sources) / outgoing[block.nodes]


@kernel
def _squares(indptr: Array, indices: Array, weights: Array, of_rows: Array, columns: int) -> Array:
    sums = np.zeros(columns)
    for row in range(len(of_rows)):
        for entry in range(indptr[row], indptr[row + 1]):
            sums[indices[entry]] += of_rows[row] * (np.float64(weights[entry]) ** 2 if len(weights) else 1.0)
    return sums


def inverse_chances(importance: Array, size: int, rng: np.random.Generator) -> Array:
    """Draw `size` items by importance. Return weights that average 1, and are 0 for the items left out.

    This is priority sampling (Duffield, Lund and Thorup 2007), which stays unbiased without replacement.
    """
    priorities = importance / (1 - rng.random(len(importance)))
    threshold = np.partition(priorities, -size - 1)[-size - 1]
    weights, drawn = np.zeros(len(importance)), priorities > threshold
    weights[drawn] = np.maximum(1, threshold / importance[drawn])
    return weights
