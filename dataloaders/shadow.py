"""A subgraph of its own for each output node (ShaDow; Zeng et al. 2021)."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator

from gtrain.arrays import Array
from gtrain.dataloaders.neighbor import Fanouts, drawn_starts, pick_uniformly
from gtrain.dataloaders.pagerank import EPS, RESTART, TOP, Restart, Tolerance, rows_for, task_pagerank
from gtrain.dataloaders.sampler import Sample, Sampler, Task, filled, refuse_unused, settled
from gtrain.graph.graph import Graph
from gtrain.graph.subgraph import distinct, induce_each
from gtrain.kernels.cpu.random import draw_seed
from gtrain.kernels.sparse import SparseMatrix, entry_rows
from gtrain.settings import Count


class ShadowSampler(Sampler):
    """However deep the model, an output node sees only its scope. Scopes share no messages."""

    scope: Literal["pagerank", "hops"] = "pagerank"
    """An output node's subgraph: its nodes of highest PageRank, or neighbours drawn hop by hop."""
    batch_size: Count = 1024
    """Output nodes a batch."""
    fanouts: Fanouts | None = None
    """For the scope `hops`: neighbours drawn at each hop, whatever the model's depth. Unset: 10, 5."""
    top: Count | None = None
    """For the scope `pagerank`: nodes beside the output node. Unset: 16."""
    restart: Restart | None = None
    """PageRank's chance of returning to its start. Unset: 0.25."""
    eps: Tolerance | None = None
    """PageRank's tolerance. Unset: 2e-4."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        refuse_unused(self, "scope", *(("top", "restart", "eps") if self.scope == "hops" else ("fanouts",)))
        return self

    def resolved(self, graph: Graph, hops: int) -> Self:
        if self.scope == "hops":
            return filled(self, fanouts=(10, 5))
        return filled(self, top=TOP, restart=RESTART, eps=EPS)

    def evaluator(self) -> Sampler:
        return self

    def plan(self, task: Task, rng: np.random.Generator) -> Sequence[Any]:
        if self.scope == "pagerank":
            self._scores(task)
        return task.batches(self.batch_size, rng)

    def sample(self, task: Task, item: Any, rng: np.random.Generator) -> Sample:
        if self.scope == "pagerank":
            rows = rows_for(task, self._scores(task), item)
            owners, members = entry_rows(rows.indptr), rows.indices
        else:
            owners, members = _draw_hops(task.graph, item, settled(self.fanouts), rng)
        return Sample(induce_each(task.graph, task.hops, item, owners, members).blocks(task.graph))

    def _scores(self, task: Task) -> SparseMatrix:
        return task_pagerank(task, settled(self.top), settled(self.restart), settled(self.eps))


def _draw_hops(
    graph: Graph, roots: Array, fanouts: Sequence[int], rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the nodes drawn for each root, as (position in `roots`, node) pairs."""
    count = graph.num_nodes
    drawn = [np.arange(len(roots), dtype=np.int64) * count + roots]
    for fanout in fanouts:
        owners, nodes = np.divmod(drawn[-1], count)
        lows, highs = graph.indptr[nodes], graph.indptr[nodes + 1]
        starts = drawn_starts(highs - lows, fanout)
        sources = graph.indices[pick_uniformly(lows, highs, starts, draw_seed(rng))]
        drawn.append(distinct(np.repeat(owners, np.diff(starts)) * count + sources))
    return np.divmod(np.concatenate(drawn), count)
