"""Exact inference: the model's own layers, one at a time, over chunks of rows cut by a byte budget."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import ByteSize
from torch import Tensor

from gtrain.graph.batch import Inputs, features_kept
from gtrain.graph.block import Block
from gtrain.graph.graph import Graph
from gtrain.graph.hops import full_block
from gtrain.graph.locality import order_if_it_pays, places_of
from gtrain.inference import tables
from gtrain.inference.blocks import listed_block, looked_up, running_edges, with_neighbours
from gtrain.inference.needs import chunk_budget, needs
from gtrain.kernels import backend, buffers, resident, transfer
from gtrain.kernels.jit import Array
from gtrain.kernels.rows import Rows
from gtrain.kernels.sparse import SparseMatrix
from gtrain.memory import bounded
from gtrain.models import label_inputs
from gtrain.models.foreign import Foreign
from gtrain.models.layer import Layer
from gtrain.models.network import Network, Stage
from gtrain.ranks import ALONE, Ranks
from gtrain.settings import Bytes, Settings

_BYTES_OF_AN_EDGE = 48  # its place in the graph and the block, its weights, and its share of the node list
_COPIES_OF_A_ROW = 3

Fold = tuple[Array, Array | None]  # a mask over the asked nodes, and the labels to hide from those


class InferenceConfig(Settings):
    section: ClassVar[str] = "inference"

    chunk_bytes: Bytes = ByteSize(32 << 20)
    """Working memory for one chunk of exact inference, such as 64MiB. At most a sixteenth of `memory`."""


class _Bound(Settings):
    memory: Bytes | None


def chunked_pass(
    model: Network,
    graph: Graph,
    nodes: Any = None,
    *,
    memory: Any = None,
    chunk_bytes: int | str | None = None,
    embeddings: bool = False,
) -> Tensor:
    """Return exact fp32 logits, a row for each of `nodes` in their order (by default all of the target type).

    Only what those nodes need is computed. With `embeddings`, return the last layer's input instead.
    Tables that do not fit in `memory`, or in what is free, are mapped files; so may the result be.
    """
    limit = _Bound(memory=memory).memory
    with (resident.bounded if transfer.is_remote(model.device) else bounded)(limit):
        if limit is not None:
            needs(model, graph, _chunk_bytes(chunk_bytes), whole=nodes is None).check()
        return split_pass(ALONE, model, graph, nodes, chunk_bytes=chunk_bytes, embeddings=embeddings)


def split_pass(
    ranks: Ranks,
    model: Network,
    graph: Graph,
    nodes: Any = None,
    *,
    chunk_bytes: int | str | None = None,
    embeddings: bool = False,
    folds: Callable[[Graph, Array], list[Fold]] = label_inputs.folds,
) -> Tensor:
    """`chunked_pass`, in which each rank computes a part of each layer's rows, and all get the result."""
    model.check_fits(graph)
    run = _Pass(model, graph, chunk_budget(_chunk_bytes(chunk_bytes)), ranks)
    asked = np.arange(graph.target.count, dtype=np.int32) if nodes is None else graph.select(nodes)
    *stages, last = model.each_stage()
    stages, width = (stages, last.layer.inputs) if embeddings else ([*stages, last], last.layer.outputs)
    if not len(asked):
        return torch.empty(0, width)
    with evaluating(model), features_kept(graph, model.device):
        passes = folds(graph, asked) if model.config.label_inputs else [(asked >= 0, None)]
        if len(passes) == 1:
            return run.table(stages, asked, passes[0][1]).whole(asked)
        out = tables.zeros(len(asked), width)
        for mask, hidden in passes:
            run.table(stages, asked[mask], hidden).copy_to(out, np.flatnonzero(mask), asked)
    return out


def _chunk_bytes(given: int | str | None) -> int:
    options: dict[str, Any] = {} if given is None else {"chunk_bytes": given}
    return int(InferenceConfig(**options).chunk_bytes)


@contextmanager
def evaluating(model: Network) -> Iterator[None]:
    """Run in fp32, without dropout or gradients, and leave the model's mode as it was."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False), buffers.reusing():
            yield
    finally:
        model.train(was_training)


@dataclass(frozen=True, eq=False)
class _Table:
    """A layer's rows for some nodes: on the device, in memory or on disk."""

    rows: Tensor
    places: Array | None = None  # each node's row; None where that is its number
    projected: bool = False  # by the layer that reads them

    @classmethod
    def of(cls, rows: Tensor, nodes: Array) -> "_Table":
        in_order = np.array_equal(nodes, np.arange(len(nodes), dtype=np.int32))
        return cls(rows, None if in_order else places_of(nodes))

    def take(self, nodes: Array) -> Rows:
        return Rows(self.rows, self._index(nodes))

    def whole(self, nodes: Array) -> Tensor:
        """Return the nodes' rows on the host."""
        index, rows = self._index(nodes), np.arange(len(nodes), dtype=np.int32)
        if not self.rows.is_cpu:
            return self.copy_to(tables.blank(len(nodes), self.rows.shape[1]), rows, nodes)
        in_order = len(self.rows) == len(rows) and np.array_equal(index, rows)
        return self.rows if in_order else tables.taken(self.rows, index)

    def copy_to(self, out: Tensor, rows: Array, nodes: Array) -> Tensor:
        return tables.put(out, rows, lambda some: self.take(nodes[some]).dense().cpu())

    def _index(self, nodes: Array) -> Array:
        return nodes if self.places is None else looked_up(self.places, nodes)


@dataclass(frozen=True, eq=False)
class _Encoded:
    """The first layer's input, made for the nodes that are asked for."""

    model: Network
    graph: Graph
    hidden: Array | None
    projected: ClassVar[bool] = False

    def take(self, nodes: Array) -> Rows:
        inputs = replace(Inputs.gather(self.graph, nodes), hidden=self.hidden)
        return self.model.encoder(inputs, self.model.device)

    @property
    def is_sparse(self) -> bool:
        features = self.graph.target.features
        return not self.model.encoder.types and features is not None and features.is_sparse

    @property
    def are_the_features(self) -> bool:
        encoder = self.model.encoder
        return not encoder.types and encoder.labels is None and encoder.norm is None

    @property
    def floats(self) -> int:
        """What a row holds on its way through the encoder."""
        tables = [kind.features.table for kind in self.graph.node_types if kind.features is not None]
        widths = [
            2 * len(t.values) // max(1, t.shape[0]) if isinstance(t, SparseMatrix) else t.shape[1]
            for t in tables
        ]
        return max([*widths, 0 if self.is_sparse else self.model.encoder.width])


_Source = _Table | _Encoded


@dataclass(eq=False)
class _Pass:
    model: Network
    graph: Graph
    budget: int
    ranks: Ranks

    def table(self, stages: list[Stage], asked: Array, hidden: Array | None) -> _Table:
        """Return the last stage's rows for the `asked` nodes."""
        needed = self._needed(stages, asked)
        source: _Source = _Encoded(self.model, self.graph, hidden)
        for stage, following in zip(stages, [*stages[1:], None], strict=False):
            sources, nodes = needed.pop(), needed[-1]
            # Rows that are only read through their projection are never stored.
            early = following and not following.residual and self._projects(following, nodes, needed[-2])
            read = self._readable(stage, source, sources, nodes)
            source = source if stage.residual else read
            source = self._apply(stage, read, source, nodes, following.layer if following and early else None)
            del read
        return source if isinstance(source, _Table) else self._stored(source, needed[0])

    def _needed(self, stages: list[Stage], asked: Array) -> list[Array]:
        """Return the nodes of each table, from the last to the input, in the order of its rows."""
        marked = np.zeros(self.graph.num_nodes, bool)
        marked[asked] = True
        masks = [marked]
        for stage in reversed(stages):
            masks.append(with_neighbours(self.graph, masks[-1]) if stage.layer.reads_edges else masks[-1])
        degrees, layers = np.diff(self.graph.indptr), (stage.layer for stage in reversed(stages))
        reads = [
            (int(degrees.sum(where=mask)), min(layer.inputs, layer.outputs))
            for layer, mask in zip(layers, masks, strict=False)
            if layer.reads_edges
        ]
        if (order := order_if_it_pays(self.graph, reads)) is None:
            return [np.flatnonzero(mask).astype(np.int32) for mask in masks]
        return [order if mask.all() else order[mask[order]] for mask in masks]

    def _projects(self, stage: Stage, sources: Array, destinations: Array) -> bool:
        edges = int(running_edges(self.graph.indptr, destinations)[-1])
        return stage.layer.projects_first(len(sources), len(destinations), edges)

    def _readable(self, stage: Stage, source: _Source, sources: Array, nodes: Array) -> _Source:
        """Return what the stage's edges read. Many read one row, so each is worked out once, beforehand."""
        layer, device = stage.layer, self.model.device
        if not layer.reads_edges or source.projected:
            return source
        if (isinstance(source, _Encoded) and source.is_sparse) or self._projects(stage, sources, nodes):
            floats = max(_floats(source), layer.outputs)
            table = self._fill(sources, floats, 0, lambda part: layer.project(source.take(part).to(device)))
            return replace(table, projected=True)
        if isinstance(source, _Encoded) and not source.are_the_features:
            return self._stored(source, sources)
        return source

    def _stored(self, source: _Encoded, nodes: Array) -> _Table:
        floats = max(source.floats, self.model.encoder.width)
        return self._fill(nodes, floats, 0, lambda part: source.take(part).densified())

    def _apply(self, stage: Stage, read: _Source, own: _Source, nodes: Array, then: Layer | None) -> _Table:
        """Return the stage's rows for `nodes`, or their projection by the following layer, `then`."""
        layer, device = stage.layer, self.model.device
        step = layer if not layer.reads_edges else layer.combine if read.projected else layer.direct
        # The twins and users' layers gather the source rows. The compiled kernels read them where they lie.
        gathers = not backend.compiled(device) or isinstance(layer, Foreign)
        block_of = Block.without_edges if not layer.reads_edges else full_block if gathers else listed_block

        def compute(part: Array) -> Tensor:
            block = block_of(self.graph, part)
            out = step(block, read.take(block.nodes).to(device))
            out = stage.finish(out, lambda: own.take(part).to(device))
            return out if then is None else then.project(Rows(out))

        of_edge = _BYTES_OF_AN_EDGE + 4 * (layer.edge_floats + gathers * _floats(read))
        table = self._fill(nodes, max(_floats(own), layer.outputs), of_edge * layer.reads_edges, compute)
        return replace(table, projected=then is not None)

    def _fill(self, nodes: Array, floats: int, edge_bytes: int, compute: Callable[[Array], Tensor]) -> _Table:
        """`floats` is the width of the widest row that `compute` works on."""
        spent = np.arange(len(nodes) + 1) * (4 * _COPIES_OF_A_ROW * floats)
        if edge_bytes:
            spent += edge_bytes * running_edges(self.graph.indptr, nodes)
        rank, size = self.ranks.rank, self.ranks.size
        bounds = [*np.searchsorted(spent, np.arange(size) * spent[-1] // size).tolist(), len(nodes)]
        table, start, end = None, bounds[rank], bounds[rank + 1]
        for span, rows in self._chunks(spent, start, end, lambda span: compute(nodes[span])):
            table = self._blank(len(nodes), rows.shape[1]) if table is None else table
            table[span] = rows
            del rows
        return _Table.of(self._joined(table, bounds), nodes)

    def _blank(self, rows: int, width: int) -> Tensor:
        if resident.fits(4 * rows * width, device := self.model.device):
            return torch.empty(rows, width, dtype=torch.float32, device=device)
        return tables.blank(rows, width)

    def _joined(self, table: Tensor | None, bounds: list[int]) -> Tensor:
        """A rank has no table if there are fewer rows than ranks. All must send from one kind of device."""
        own = (0, True) if table is None else (table.shape[1], table.is_cpu)
        widths, on_host = zip(*self.ranks.gather("a layer", own), strict=True)
        if table is None or (any(on_host) and not table.is_cpu):
            host = tables.blank(bounds[-1], max(widths))
            table = host if table is None else host.copy_(table)
        self.ranks.join_rows(table, bounds)
        return table

    def _chunks(
        self, spent: Array, start: int, end: int, compute: Callable[[slice], Tensor]
    ) -> Iterator[tuple[slice, Tensor]]:
        while start < end:
            fitting = int(np.searchsorted(spent, spent[start] + self.budget, side="right")) - 1
            span = slice(start, stop := min(max(start + 1, fitting), end))
            try:
                yield span, compute(span)
                start = stop
            except (MemoryError, RuntimeError) as error:
                if stop - start == 1 or not buffers.is_out_of_memory(error):
                    raise
                self.budget = int(spent[stop] - spent[start]) // 2
                logging.getLogger("gtrain").warning(
                    f"Out of memory: inference chunks now take {self.budget:,} bytes."
                )


def _floats(source: _Source) -> int:
    return source.floats if isinstance(source, _Encoded) else source.rows.shape[1]
