"""Label spreading (Zhou et al. 2004): what label propagation and Correct and Smooth both do."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gtrain import memory
from gtrain.graph.graph import Graph
from gtrain.graph.locality import order_if_it_pays, places_of
from gtrain.graph.pieces import pieces, row_pieces
from gtrain.inference import tables
from gtrain.inference.blocks import listed_block, looked_up, running_edges
from gtrain.kernels import buffers
from gtrain.kernels.aggregate import aggregate
from gtrain.kernels.jit import Array, kernel
from gtrain.kernels.rows import Rows
from gtrain.kernels.sparse import SparseMatrix

TINY = 1e-20  # stands for a share of zero: it has a logarithm, and its products are not subnormal
_USUAL_STEPS = 40  # of one spreader
_PIECES_OF_A_PRODUCT = 4


class Spreader:
    """Spreads rows of the target nodes through nodes of every type, over edges of every relation."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @cached_property
    def _layout(self) -> tuple[SparseMatrix, Array]:
        """The matrix, in an order that keeps neighbours close, and each node's place in that order."""
        graph, weights = self.graph, self.graph.plain_weights
        order = order_if_it_pays(graph, [(_USUAL_STEPS * graph.num_edges, graph.num_outputs)])
        order = np.arange(graph.num_nodes, dtype=np.int32) if order is None else order
        indptr, places = running_edges(graph.indptr, order), places_of(order)
        indices, values = _edge_array(graph, np.int32), _edge_array(graph, np.float32)
        for rows in row_pieces(indptr, _PIECES_OF_A_PRODUCT):
            block, edges = listed_block(graph, order[rows]), slice(indptr[rows.start], indptr[rows.stop])
            indices[edges] = looked_up(places, block.nodes[block.num_destinations :])
            values[edges] = 1 if weights is None else weights[block.edges]
        _normalise(indptr, indices, values)
        return SparseMatrix(indptr, indices, values, graph.num_nodes), places

    def spread(
        self, start: Tensor, alphas: Sequence[float], steps: int, nodes: Array | None = None
    ) -> list[Tensor]:
        """Return, for each alpha, the rows of `nodes` after `steps` of x <- alpha S x + (1 - alpha) start.

        Unrolled, that is a weighted sum of the powers of S times `start`, which all alphas share.
        """
        (matrix, places), width = self._layout, start.shape[1]
        padded = width + gap if (gap := -width % tables.LINE) <= width // 8 else width
        power, spare = (tables.zeros(self.graph.num_nodes, padded) for _ in range(2))
        power[:, :width].index_copy_(0, torch.from_numpy(places[: len(start)]).long(), start)
        rows = torch.from_numpy(places[: len(start)] if nodes is None else places[nodes])
        sums = [tables.zeros(len(rows), width) for _ in alphas]
        with buffers.reusing():
            for step in range(steps + 1 if any(alphas) else 1):
                if step:
                    power, spare = _multiply(matrix, power, spare), power
                for span in pieces(len(rows), width):
                    part = power.index_select(0, rows[span])[:, :width]
                    for total, alpha in zip(sums, alphas, strict=True):
                        total[span].add_(part, alpha=alpha**step * (1 - alpha if step < steps else 1))
        return sums


def _multiply(matrix: SparseMatrix, table: Tensor, out: Tensor) -> Tensor:
    weights = matrix.indptr + np.arange(len(matrix.indptr)) * table.shape[1]  # bounds both edges and floats
    for rows in row_pieces(weights, _PIECES_OF_A_PRODUCT):
        indptr = matrix.indptr[rows.start : rows.stop + 1]
        edges = slice(indptr[0], indptr[-1])
        part = SparseMatrix(indptr - indptr[0], matrix.indices[edges], matrix.values[edges], len(table))
        out[rows] = aggregate(part, Rows(table))
    return out


def _edge_array(graph: Graph, dtype: type) -> Array:
    """It is read from end to end, which a disk does well, so it leaves the memory to the tables."""
    make = memory.zeros if tables.has_room(16 * graph.num_edges) else memory.on_disk
    return make((graph.num_edges,), dtype)


def label_table(graph: Graph, classes: int) -> Tensor:
    """Return a row to spread for each target node: a training node's label, else zeros."""
    table = tables.zeros(graph.target.count, classes + graph.multi_label)
    return tables.put(table, graph.splits["train"], lambda some: label_rows(graph, some, classes))


def label_rows(graph: Graph, train: Array, classes: int) -> Tensor:
    labels = torch.from_numpy(graph.labels[train])
    if graph.multi_label:
        return with_mass(labels.float())
    return torch.zeros(len(labels), classes).scatter_(1, labels[:, None], 1.0)


def with_mass(shares: Tensor) -> Tensor:
    """Add a column of ones. Several labels do not sum to 1, so this tells how much has reached a node."""
    return functional.pad(shares, (0, 1), value=1.0)


def as_logits(spread: Tensor, floor: Tensor, trace: float, multi_label: bool) -> Tensor:
    """Return logits for spread rows. No share falls below `trace` times what the logits `floor` give."""
    if not multi_label:
        shares = spread / spread.sum(dim=1, keepdim=True).clamp_min(TINY)
        return torch.maximum(shares, trace * floor.softmax(dim=-1) + TINY).log_()
    mass = spread[:, -1:].clamp_min(0)
    with_label, without = spread[:, :-1] / (mass + TINY), (mass - spread[:, :-1]) / (mass + TINY)
    return (
        torch.maximum(with_label, trace * floor.sigmoid() + TINY).log_()
        - torch.maximum(without, trace * (-floor).sigmoid() + TINY).log_()
    )


@kernel
def _normalise(indptr: Array, indices: Array, values: Array) -> None:
    """Divide each edge's weight by the root of its ends' degrees. Self-loops count for nothing."""
    incoming, outgoing = np.zeros(len(indptr) - 1), np.zeros(len(indptr) - 1)
    for row in range(len(indptr) - 1):
        for edge in range(indptr[row], indptr[row + 1]):
            if indices[edge] == row:
                values[edge] = 0
            incoming[row] += values[edge]
            outgoing[indices[edge]] += values[edge]
    for row in range(len(indptr) - 1):
        for edge in range(indptr[row], indptr[row + 1]):
            if values[edge] > 0:
                values[edge] /= np.sqrt(incoming[row] * outgoing[indices[edge]])
