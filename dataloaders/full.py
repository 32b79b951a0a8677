"""No sampling: every neighbour is kept."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gtrain.arrays import Array
from gtrain.dataloaders.sampler import Sample, Sampler, Task, expand
from gtrain.graph.block import Block
from gtrain.graph.hops import full_block
from gtrain.memory import limit
from gtrain.settings import Count

_BYTES_AN_EDGE = 12  # while a block is made


class FullSampler(Sampler):
    """Keeps every neighbour of the output nodes."""

    batch_size: Count | None = None
    """Output nodes a batch. Unset, one batch holds them all: full-batch training."""

    def plan(self, task: Task, rng: np.random.Generator) -> Sequence[Any]:
        if self.batch_size is not None:
            return task.batches(self.batch_size, rng)
        return [task.memo("whole", lambda: _whole(task))]

    def repeats_batches(self, task: Task) -> bool:
        return self.batch_size is None and type(self).sample is FullSampler.sample

    def sample(self, task: Task, item: Any, rng: np.random.Generator) -> Sample:
        if isinstance(item, Sample):
            return item
        return expand(item, task.hops, lambda _, destinations: full_block(task.graph, destinations))


def _whole(task: Task) -> Sample:
    def draw(_: int, destinations: Array) -> Block:
        edges = int((task.graph.indptr[destinations + 1] - task.graph.indptr[destinations]).sum())
        limit.need(_BYTES_AN_EDGE * edges, f"With sampler.name=full, a layer of {edges:,} edges")
        return full_block(task.graph, destinations)

    return expand(task.nodes, task.hops, draw)
