"""Influence-based mini-batching, node by node (IBMB; Gasteiger, Qian and Günnemann 2022)."""

from typing import Self

import numpy as np
from pydantic import model_validator

from gtrain.dataloaders.merging import merge_closest
from gtrain.dataloaders.node_sets import NodeSet, NodeSetSampler
from gtrain.dataloaders.pagerank import EPS, RESTART, TOP, Restart, Tolerance, rows_for, task_pagerank
from gtrain.dataloaders.sampler import Task, filled, share
from gtrain.errors import InputError
from gtrain.graph.graph import Graph
from gtrain.graph.subgraph import Subgraph, induce
from gtrain.kernels.sparse import SparseMatrix
from gtrain.settings import Count


class TopNodesSampler(NodeSetSampler):
    """The base of samplers in which each output node brings its nodes of highest PageRank."""

    top: Count = TOP
    """Auxiliary nodes an output node."""
    restart: Restart = RESTART
    """PageRank's chance of returning to its start."""
    eps: Tolerance = EPS
    """PageRank's tolerance: the residual that may remain for each edge of a node."""

    def _scores(self, task: Task) -> SparseMatrix:
        return task_pagerank(task, self.top, self.restart, self.eps)

    def _subgraph(self, task: Task, node_set: NodeSet) -> Subgraph:
        members = rows_for(task, self._scores(task), node_set.outputs).indices
        return induce(task.graph, task.hops, node_set.outputs, members)


class IbmbNodeSampler(TopNodesSampler):
    """Each output node brings its nodes of highest PageRank; close output nodes share a fixed batch."""

    batch_size: Count | None = None
    """The most output nodes a batch. Unset: a 32nd of the training nodes, between 64 and 9,000."""
    max_nodes: Count | None = None
    """The most nodes a batch, auxiliary ones included. Set alone, it replaces `batch_size`."""

    @model_validator(mode="after")
    def _check_room(self) -> Self:
        if self.max_nodes is not None and self.max_nodes <= self.top:
            raise InputError(
                f"sampler.max_nodes={self.max_nodes} has no room for one output node and its "
                f"sampler.top={self.top} auxiliary nodes. Raise the first, or lower the second."
            )
        return self

    def resolved(self, graph: Graph, hops: int) -> Self:
        return self if self.max_nodes else filled(self, batch_size=default_batch_size(graph))

    def _node_sets(self, task: Task, rng: np.random.Generator) -> list[NodeSet]:
        batches = merge_closest(task.nodes, self._scores(task), self.batch_size, self.max_nodes)
        return [NodeSet(task.nodes[rows]) for rows in batches]


def default_batch_size(graph: Graph) -> int:
    return share(len(graph.splits["train"]), 32, 64, 9000)
