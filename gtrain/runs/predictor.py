"""A trained model laid on a graph that may have grown, or be new."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gtrain.arrays import Array
from gtrain.distributed.ranks import ALONE
from gtrain.graph.graph import Graph
from gtrain.inference.blocks import with_neighbours
from gtrain.inference.layerwise import Fold, layerwise_inference
from gtrain.inference.postprocess import Postprocessing
from gtrain.inference.spreading import LabelPropagation
from gtrain.kernels.backend import Backend, using
from gtrain.memory import tables
from gtrain.models.stack import Network


@dataclass(frozen=True, eq=False)
class Predictor:
    model: Network
    graph: Graph  # with the run's split, and no labels but its training labels
    folds: Array  # for each target node, the fold that its label was hidden with in the run, or -1
    postprocessing: Postprocessing
    chunk_bytes: int
    backend: Backend

    def logits(self, nodes: Array) -> Tensor:
        """Return the final logits of `nodes`, running the network for no more nodes than they depend on."""
        graph, smoothing = self.graph, self.postprocessing.correct_and_smooth
        if smoothing is None or not len(smoothed := nodes[self.folds[nodes] < 0]):
            return self._network(nodes).div_(self.postprocessing.network_temperature)
        needed = _within(graph, smoothed, smoothing.hops)
        needed[nodes] = True
        own = self._network(found := np.flatnonzero(needed))
        if not needed.all():
            own = tables.zeros(len(needed), own.shape[1]).index_copy_(0, torch.from_numpy(found), own)
        with using(self.backend), tables.recycling():
            final = self.postprocessing.apply(LabelPropagation(graph, self.model.device), own)
        return tables.moved(tables.taken(final, nodes), tables.HOST)

    def embeddings(self, nodes: Array) -> Tensor:
        return self._network(nodes, embeddings=True)

    def _network(self, nodes: Array, *, embeddings: bool = False) -> Tensor:
        run = partial(layerwise_inference, ALONE, self.model, self.graph, folds=self._folds)
        with using(self.backend):
            return run(nodes, chunk_bytes=self.chunk_bytes, embeddings=embeddings)

    def _folds(self, graph: Graph, nodes: Array) -> list[Fold]:
        train, own = graph.splits["train"], self.folds[nodes]
        return [(own == fold, train[self.folds[train] == fold]) for fold in np.unique(own)]


def _within(graph: Graph, nodes: Array, hops: int) -> Array:
    """Return a mask of the target nodes whose messages reach `nodes` in at most `hops` steps."""
    reached = np.zeros(graph.num_nodes, bool)
    reached[nodes] = True
    newest = reached.copy()
    for _ in range(hops):
        if not newest.any() or reached[: graph.target.count].all():
            break
        newest = with_neighbours(graph, newest) & ~reached
        reached |= newest
    return reached[: graph.target.count]
