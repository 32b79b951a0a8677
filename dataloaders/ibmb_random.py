"""Random output nodes with IBMB's auxiliary nodes (Gasteiger, Qian and Günnemann 2022)."""

from typing import Self

import numpy as np

from gtrain.dataloaders.ibmb_node import TopNodesSampler, default_batch_size
from gtrain.dataloaders.node_sets import NodeSet
from gtrain.dataloaders.sampler import Task, filled, settled
from gtrain.graph.graph import Graph
from gtrain.settings import Count


class IbmbRandomSampler(TopNodesSampler):
    """Output nodes are grouped at random, and each brings its nodes of highest PageRank."""

    batch_size: Count | None = None
    """Output nodes a batch. Unset: a 32nd of the training nodes, between 64 and 9,000."""
    redraw: bool = False
    """Group the output nodes anew each epoch."""

    def resolved(self, graph: Graph, hops: int) -> Self:
        return filled(self, batch_size=default_batch_size(graph))

    def _fixed_seed(self, task: Task) -> int | None:
        if not task.training:
            return 0
        return None if self.redraw else task.seed

    def _node_sets(self, task: Task, rng: np.random.Generator) -> list[NodeSet]:
        self._scores(task)  # now, on one thread
        # Even sizes: a short last batch would weigh the same few nodes up in every epoch.
        batches = np.array_split(rng.permutation(task.nodes), -(-len(task.nodes) // settled(self.batch_size)))
        return list(map(NodeSet, batches))
