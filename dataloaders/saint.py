"""Random subgraphs with estimated corrections (GraphSAINT; Zeng et al. 2020)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator

from gtrain.arrays import Array
from gtrain.dataloaders.cache import Arrays, cached
from gtrain.dataloaders.sampler import Sample, Sampler, Task, filled, is_asked, refuse_unused, settled, share
from gtrain.graph.graph import Graph
from gtrain.graph.subgraph import Subgraph, distinct, induce
from gtrain.kernels.cpu.random import below, draw_seed
from gtrain.kernels.jit import kernel
from gtrain.memory import limit, spill
from gtrain.settings import Count

_COVERAGE = 50
_BYTES_A_NODE = 32
_LEAST_DRAWS = 20_000  # of nodes in pre-sampling: cheap, and it makes a small graph's estimates sharp


class SaintSampler(Sampler):
    """A batch is the subgraph among randomly drawn nodes. Weights undo the draw's preferences."""

    method: Literal["walk", "node", "edge"] = "walk"
    """What is drawn: random walks, nodes or edges."""
    batch_size: Count | None = None
    """Walks, nodes or edges a batch. Unset: enough for a 32nd of the nodes, between 256 and 65,536."""
    walk_length: Count | None = None
    """Steps of a walk. Unset: one more than the model has layers."""
    start: Literal["all", "targets", "outputs"] | None = None
    """Where walks start: at any node (the default), at nodes of the target type, or at training nodes."""
    steps: Count | None = None
    """Batches an epoch. Unset: as many as draw each node once on average."""
    normalize: Literal["both", "loss", "aggregation", "none"] = "both"
    """What is corrected for the chances of being drawn."""
    coverage: Count | None = None
    """Times that pre-sampling draws each node on average. Unset: 50, or more on a tiny graph."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.method != "walk":
            refuse_unused(self, "method", "walk_length", "start")
        return self

    def resolved(self, graph: Graph, hops: int) -> Self:
        sampler = filled(self, walk_length=hops + 1, start="all") if self.method == "walk" else self
        size = -(-share(graph.num_nodes, 32, 256, 65536) // sampler._nodes_a_draw)
        size = min(size, graph.num_nodes)
        return filled(sampler, batch_size=size, coverage=max(_COVERAGE, _LEAST_DRAWS // graph.num_nodes))

    @property
    def _nodes_a_draw(self) -> int:
        return {"node": 1, "edge": 2}.get(self.method) or settled(self.walk_length) + 1

    def _starts(self, task: Task) -> int:
        sizes = {"targets": task.graph.target.count, "outputs": len(task.nodes)}
        return sizes.get(self.start or "all", task.graph.num_nodes)

    def _batches_to_cover(self, task: Task, times: int) -> int:
        draws = min(self._starts(task) * times, -(-task.graph.num_nodes * times // self._nodes_a_draw))
        return -(-draws // settled(self.batch_size))

    def plan(self, task: Task, rng: np.random.Generator) -> Sequence[Any]:
        if self.method == "node":
            _chances(task)
        if not task.training:
            return task.batches(settled(self.batch_size), rng)
        if self.normalize != "none":
            self._weights(task)
        return range(self.steps or self._batches_to_cover(task, 1))

    def sample(self, task: Task, item: Any, rng: np.random.Generator) -> Sample:
        if not task.training:  # the asked nodes take the place of the walks' random starts
            return Sample(induce(task.graph, task.hops, item, self._draw(task, rng, item)).blocks(task.graph))
        subgraph, scale = self._subgraph(task, rng), None
        if self.normalize in ("both", "aggregation"):
            scale = self._weights(task)["edges"][subgraph.edges]
        blocks = tuple(replace(b, corrected=scale is not None) for b in subgraph.blocks(task.graph, scale))
        if self.normalize not in ("both", "loss"):
            return Sample(blocks)
        weights = self._weights(task)
        return Sample(blocks, weights["nodes"][subgraph.outputs], float(weights["outputs"]))

    def _draw(self, task: Task, rng: np.random.Generator, starts: Array | None = None) -> Array:
        graph, size = task.graph, settled(self.batch_size)
        if self.method == "node":
            chances = _chances(task)
            return np.searchsorted(chances, np.sort(rng.random(size)) * chances[-1]).astype(np.int32)
        if starts is None:
            starts = rng.integers(self._starts(task), size=size, dtype=np.int32)
            starts = task.nodes[starts] if self.start == "outputs" else starts
        # One step from a uniform start takes an edge with a chance of 1/degree(u) + 1/degree(v).
        return _walk(graph.indptr, graph.indices, starts, self._nodes_a_draw - 1, draw_seed(rng))

    def _subgraph(self, task: Task, rng: np.random.Generator) -> Subgraph:
        nodes = distinct(self._draw(task, rng))
        outputs = nodes[is_asked(task)[nodes]]
        return induce(task.graph, task.hops, outputs if len(outputs) else rng.choice(task.nodes, 1), nodes)

    def _weights(self, task: Task) -> Arrays:
        def load() -> Arrays:
            settings = self.model_dump(mode="json", exclude={"steps", "normalize"})
            key = {
                "saint weights": [settings, task.hops],
                "graph": task.graph.structure_key,
                "nodes": task.nodes,
            }
            return cached(key, lambda: self._presample(task))

        return task.memo("weights", load)

    def _presample(self, task: Task) -> Arrays:
        """Return each node's loss weight and each edge's scale, from how often they are drawn.

        Counts start at 1, for the batch in which a weight is used. That keeps it finite and nearly unbiased.
        """
        graph, rng = task.graph, np.random.default_rng(0)
        limit.need(_BYTES_A_NODE * graph.num_nodes, "GraphSAINT's pre-sampling")
        of_nodes, of_edges = np.ones(graph.num_nodes, np.float32), spill.zeros(graph.num_edges, np.float32)
        of_edges.fill(1)
        batches = self._batches_to_cover(task, settled(self.coverage))
        for _ in range(batches):
            subgraph = self._subgraph(task, rng)
            of_nodes[subgraph.destinations] += 1
            of_edges[subgraph.edges] += 1
        # The loss is divided by the average batch's output nodes, so a weight of 1 is the average chance.
        average = of_nodes[task.nodes].mean(dtype=np.float64)
        outputs = np.array((average - 1) * len(task.nodes) / batches)
        _invert_rows(graph.indptr, of_nodes, of_edges)
        if self.method == "node":
            draws = np.diff(_chances(task), prepend=0) / _chances(task)[-1], settled(self.batch_size)
            _exact_scales(graph.indptr, graph.indices, is_asked(task), task.hops, *draws, of_edges)
        of_targets = np.float32(average) / of_nodes[: graph.target.count]
        return {"nodes": of_targets, "edges": of_edges, "outputs": outputs}


def _chances(task: Task) -> Array:
    def make() -> Array:
        _add_up_chances(
            task.graph.indptr, task.graph.indices, sums := spill.zeros(task.graph.num_nodes, float)
        )
        return sums

    return task.memo(_chances, make)


@kernel
def _add_up_chances(indptr: Array, sources: Array, sums: Array) -> None:
    """A node's chance is the squared norm of its column of the row-normalised A + I, so never 0."""
    for node in range(len(sums)):
        square = (indptr[node + 1] - indptr[node] + 1.0) ** -2
        sums[node] += square
        for source in sources[indptr[node] : indptr[node + 1]]:
            sums[source] += square
    for node in range(1, len(sums)):
        sums[node] += sums[node - 1]


@kernel
def _invert_rows(indptr: Array, of_rows: Array, values: Array) -> None:
    for row in range(len(of_rows)):
        for entry in range(indptr[row], indptr[row + 1]):
            values[entry] = of_rows[row] / values[entry]


@kernel
def _exact_scales(
    indptr: Array, sources: Array, asked: Array, hops: int, chances: Array, draws: int, scales: Array
) -> None:
    """Set an edge's scale to P(destination drawn) / P(both ends drawn), for independent draws of nodes.

    Counting is biased here, since it never meets the rarest edges. But it must do for an edge whose source
    may be the reason that a batch computes the destination at all.
    """
    missed = (1 - chances) ** draws
    for node in range(len(chances)):
        for edge in range(indptr[node], indptr[node + 1]):
            source = sources[edge]
            if source != node and (asked[node] or (hops <= 2 and not asked[source])):
                neither = max(0.0, 1 - chances[node] - chances[source]) ** draws
                both = (1 - missed[node]) * (1 - missed[source]) + (neither - missed[node] * missed[source])
                scales[edge] = (1 - missed[node]) / both if draws > 1 and both > 0 else 1.0


@kernel
def _walk(indptr: Array, sources: Array, starts: Array, length: int, seed: int) -> Array:
    """Return the nodes of walks against the edges. A walk stays where no edge comes in."""
    nodes = np.empty(len(starts) * (length + 1), np.int32)
    for i in range(len(starts)):
        nodes[i] = starts[i]
    for i in range(len(starts), len(nodes)):  # all walks step together, so that their cache misses overlap
        node = nodes[i - len(starts)]
        degree = indptr[node + 1] - indptr[node]
        nodes[i] = sources[indptr[node] + below(seed, i, degree)] if degree else node
    return nodes
