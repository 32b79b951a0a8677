"""The matrix that labels are spread by, D^-1/2 A D^-1/2 without self-loops: compiled, or in plain torch."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gtrain.arrays import Array
from gtrain.graph.graph import Graph
from gtrain.graph.locality import order_if_it_pays, places_of
from gtrain.inference.blocks import running_edges
from gtrain.kernels.cpu.floats import prefetch
from gtrain.kernels.cpu.row_sum import LANES, row_sum
from gtrain.kernels.cpu.threads import over_rows
from gtrain.kernels.jit import NO_VALUES, kernel
from gtrain.memory import resident, spill, tables
from gtrain.memory.chunks import row_pieces

_USUAL_STEPS = 40  # multiplications by one matrix, over which reordering must pay for itself
_WORK_OF_AN_EDGE = 16
_ROWS_AHEAD = 6
_COLUMNS_AT_ONCE = 12 * LANES
# On a GPU a hub's row holds up the end of its piece, so pieces are as large as the room allows.
_MOST_PIECES_AT_ONCE = 512
_BYTES_OF_A_PIECE = 4 << 20  # at most, while it is multiplied
_LARGER_WHILE_MADE = 4


@dataclass(frozen=True, eq=False)
class CompiledAdjacency:
    """A copy of the graph on the host, in an order that keeps neighbours close."""

    indptr: Array
    indices: Array
    values: Array
    places: Array  # each node's row

    @classmethod
    def of(cls, graph: Graph) -> "CompiledAdjacency":
        count, work = graph.num_nodes, _WORK_OF_AN_EDGE * graph.num_edges
        order = order_if_it_pays(graph, [(_USUAL_STEPS * graph.num_edges, graph.num_outputs)])
        order = np.arange(count, dtype=np.int32) if order is None else order
        weights = NO_VALUES if graph.plain_weights is None else graph.plain_weights
        degrees = _degrees(graph.indptr, graph.indices, weights)
        of_rows, of_columns = _inverse_root(torch.from_numpy(degrees)).numpy()
        indices, values = _edge_array(graph, np.int32), _edge_array(graph, np.float32)
        matrix = cls(running_edges(graph.indptr, order), indices, values, places_of(order))
        given = graph.indptr, graph.indices, weights, of_rows, of_columns
        over_rows(_lay_out, count, work, *given, order, matrix.places, matrix.indptr, indices, values)
        return matrix

    def rows_of(self, nodes: Array) -> Array:
        return self.places[nodes]

    def multiply(self, table: Tensor, out: Tensor) -> None:
        work = (len(self.indices) + len(table)) * table.shape[1]
        over_rows(
            _multiply, len(table), work, self.indptr, self.indices, self.values, table.numpy(), out.numpy()
        )


@dataclass(frozen=True, eq=False)
class TorchAdjacency:
    """The graph's own CSR on any device, with a value for each edge. Nothing here waits for the device."""

    host_indptr: Array
    indptr: Tensor
    indices: Tensor
    values: Tensor
    at_once: int  # the size of a piece, in the units of `row_pieces`
    _cuts: dict[int, list[slice]] = field(default_factory=dict)  # by the width of the table

    @classmethod
    def of(cls, graph: Graph, device: torch.device) -> "TorchAdjacency":
        indptr, indices = (resident.forced_copy(array, device) for array in (graph.indptr, graph.indices))
        values = tables.blank(graph.num_edges, 1, device=device)[:, 0]
        if graph.plain_weights is None:
            values.fill_(1)
        else:
            values.copy_(resident.forced_copy(graph.plain_weights, device))
        at_once = _MOST_PIECES_AT_ONCE
        while at_once > _LARGER_WHILE_MADE and not resident.fits(2 * at_once * _BYTES_OF_A_PIECE, device):
            at_once //= 2
        matrix = cls(graph.indptr, indptr, indices, values, at_once)
        matrix._normalise()
        return matrix

    def _normalise(self) -> None:
        spans = list(row_pieces(self.host_indptr, self.at_once // _LARGER_WHILE_MADE))
        # In fp64, so that the order in which a GPU adds does not show in fp32.
        incoming, outgoing = self.values.new_zeros(2, len(self.indptr) - 1, dtype=torch.float64)
        for span in spans:
            rows, columns, values = self._entries(span)
            weights = values.masked_fill_(rows == columns, 0).double()
            incoming.index_add_(0, rows, weights)
            outgoing.index_add_(0, columns, weights)
        of_rows, of_columns = _inverse_root(incoming), _inverse_root(outgoing)
        for span in spans:
            rows, columns, values = self._entries(span)
            values.mul_(of_rows.index_select(0, rows)).mul_(of_columns.index_select(0, columns))

    def _entries(self, span: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Return the row, the column and the value of each entry of some rows."""
        edges, offsets = self._piece(span)
        numbers = torch.arange(edges.stop - edges.start, dtype=torch.int32, device=offsets.device)
        rows = torch.searchsorted(offsets, numbers, right=True, out_int32=True).add_(span.start - 1)
        return rows, self.indices[edges], self.values[edges]

    def _piece(self, span: slice) -> tuple[slice, Tensor]:
        first, last = int(self.host_indptr[span.start]), int(self.host_indptr[span.stop])
        return slice(first, last), (self.indptr[span.start : span.stop + 1] - first).int()

    def rows_of(self, nodes: Array) -> Array:
        return nodes

    def multiply(self, table: Tensor, out: Tensor) -> None:
        for span in self._spans(table.shape[1]):
            edges, offsets = self._piece(span)
            out[span] = functional.embedding_bag(
                self.indices[edges],
                table,
                offsets,
                mode="sum",
                per_sample_weights=self.values[edges],
                include_last_offset=True,
            )

    def _spans(self, width: int) -> list[slice]:
        """Cut the rows so that neither a piece's edges nor its floats are too many."""
        if width not in self._cuts:
            sizes = self.host_indptr + np.arange(len(self.host_indptr)) * width
            self._cuts[width] = list(row_pieces(sizes, self.at_once))
        return self._cuts[width]


def _inverse_root(degrees: Tensor) -> Tensor:
    return torch.where(degrees > 0, degrees.rsqrt(), 0).float()


def _edge_array(graph: Graph, dtype: type) -> Array:
    """Return an array with a value an edge. It goes to disk early, since it is only read in order."""
    if tables.has_room(16 * graph.num_edges):
        return np.empty(graph.num_edges, dtype)
    return spill.on_disk((graph.num_edges,), dtype)


@kernel
def _degrees(indptr: Array, sources: Array, weights: Array) -> Array:
    """Return the weighted in-degrees above the out-degrees."""
    degrees = np.zeros((2, len(indptr) - 1))
    for row in range(len(indptr) - 1):
        total = 0.0
        for edge in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            if sources[edge] != row:
                weight = weights[edge] if len(weights) else 1.0
                total += weight
                degrees[1, np.uint32(sources[edge])] += weight
        degrees[0, row] = total
    return degrees


@kernel
def _lay_out(
    start: int,
    stop: int,
    graph_indptr: Array,
    sources: Array,
    weights: Array,
    of_rows: Array,
    of_columns: Array,
    order: Array,
    places: Array,
    indptr: Array,
    indices: Array,
    values: Array,
) -> None:
    for row in range(start, stop):
        soon = graph_indptr[order[min(row + _ROWS_AHEAD, stop - 1)]]
        prefetch(sources, soon)
        prefetch(sources, soon + 16)
        node = order[row]
        first, place = np.uint64(graph_indptr[node]), np.uint64(indptr[row])
        for i in range(np.uint64(indptr[row + 1] - indptr[row])):
            source = np.uint32(sources[first + i])
            weight = weights[first + i] if len(weights) else np.float32(1)
            indices[place + i] = places[source]
            values[place + i] = 0 if source == node else weight * of_rows[node] * of_columns[source]


@kernel
def _multiply(
    start: int, stop: int, indptr: Array, indices: Array, values: Array, x: Array, out: Array
) -> None:
    width = x.shape[1]
    for row in range(start, stop):
        entries = indptr[row], indptr[row + 1]
        if width < LANES:
            out[row] = 0
            for entry in range(entries[0], entries[1]):
                for column in range(width):
                    out[row, column] += values[entry] * x[indices[entry], column]
            continue
        for first in range(0, width, _COLUMNS_AT_ONCE):
            columns = min(first, width - LANES), min(first + _COLUMNS_AT_ONCE, width)
            row_sum(x, indices, values, entries, columns, out[row])
