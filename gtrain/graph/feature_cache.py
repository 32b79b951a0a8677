"""The most-read rows of features that do not fit on the device whole."""

import numpy as np
import torch
from torch import Tensor

from gtrain.arrays import Array
from gtrain.graph.graph import Graph
from gtrain.kernels.rows import Rows
from gtrain.memory import resident, transfer
from gtrain.memory.chunks import pieces


class FeatureCache:
    """Feature rows kept on a device: those of the nodes with the most outgoing edges, drawn most often.

    Rows are held, and sent, in the type of activations if that is narrower than the table's.
    """

    def __init__(self, graph: Graph, device: torch.device, size: int, dtype: torch.dtype) -> None:
        """`size` is the most bytes to take on the device."""
        self._device = device
        self._cached: dict[int, tuple[Tensor, Array]] = {}  # by a table's id: its rows, and each node's place
        missing = [
            (start, table)
            for start, kind in zip(graph.type_starts, graph.node_types, strict=False)
            if kind.features is not None
            and isinstance(table := kind.features.table, Tensor)
            and table.numel()
            and resident.existing_copy(table, device) is None
        ]
        for start, table in missing:
            kind = dtype if dtype.itemsize < table.itemsize else table.dtype
            share = size * table.numel() // max(1, sum(its.numel() for _, its in missing))
            count = min(len(table), max(1, share // (table.shape[1] * kind.itemsize)))
            reads = (graph.loop_degrees[1] if graph.directed else np.diff(graph.indptr))[start:][: len(table)]
            chosen = np.sort(np.argpartition(reads, -count)[-count:])
            rows = torch.empty(count, table.shape[1], dtype=kind, device=device)
            for span in pieces(count, table.shape[1]):
                rows[span].copy_(table[torch.from_numpy(chosen[span])].to(kind))
            places = np.full(len(table), -1, np.int32)
            places[chosen] = np.arange(count)
            self._cached[id(table)] = rows, places

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows, _ in self._cached.values())

    def split(self, table: Tensor, index: Array) -> tuple[Rows, Tensor, Tensor] | None:
        """Return `table[index]` as rows of the cache, the rows that it lacks, and their places in `index`."""
        if id(table) not in self._cached:
            return None
        cached, places = self._cached[id(table)]
        found = places[index]
        missed = np.flatnonzero(found < 0)
        rows = transfer.staged(table, self._device, index[missed], cached.dtype)
        return Rows(cached, torch.from_numpy(found.clip(0))), rows, torch.from_numpy(missed)
