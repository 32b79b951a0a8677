"""Rows of a table, named but not yet gathered, so that kernels can read them where they lie."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from gtrain.kernels import backend, buffers, resident, transfer
from gtrain.kernels.floats import load, narrow, raw
from gtrain.kernels.jit import NO_INDEX, Array, kernel
from gtrain.kernels.sparse import SparseMatrix
from gtrain.kernels.threads import over_rows


@dataclass(frozen=True, eq=False)
class Rows:
    """`table[index]`, or the whole table. Only a dense table that needs no gradient has an index."""

    table: Tensor | SparseMatrix
    index: Array | None = None  # int32
    sent: Tensor | None = field(default=None, init=False)  # the index, on the table's device

    def __len__(self) -> int:
        return self.table.shape[0] if self.index is None else len(self.index)

    @property
    def width(self) -> int:
        return self.table.shape[1]

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.table, SparseMatrix)

    def take(self, index: Array) -> "Rows":
        if isinstance(self.table, SparseMatrix):
            return Rows(self.table.take(index))
        return Rows(self.table, index if self.index is None else self.index[index])

    def head(self, count: int) -> "Rows":
        if count == len(self):
            return self
        if self.index is not None:
            head = replace(self, index=self.index[:count])
            return head if self.sent is None else transfer.with_sent(head, self.sent[:count])
        return Rows(self.table.head(count) if isinstance(self.table, SparseMatrix) else self.table[:count])

    def to(self, device: torch.device) -> "Rows":
        """Send just these rows, or their index if the table is there. Sparse rows move when multiplied."""
        if isinstance(self.table, SparseMatrix) or self.sent is not None:
            return self
        if self.table.is_cpu and not transfer.is_remote(device):
            return self
        table = resident.existing_copy(self.table, device)
        table = self.table if table is None else table
        if table.device != transfer.indexed(device):
            return Rows(transfer.send(table, device, self.index))
        rows = Rows(table, self.index)
        return rows if self.index is None else transfer.with_sent(rows, transfer.send(self.index, device))

    def dense(self) -> Tensor:
        """Return the rows of a dense table as one tensor, in the type of activations."""
        table = self.table
        assert isinstance(table, Tensor), "sparse rows are multiplied, never made dense"
        dtype = backend.compute_dtype(table.device)
        if self.index is None:
            return table.to(dtype)
        if not backend.compiled(table.device):
            index = transfer.send(self.index, table.device) if self.sent is None else self.sent
            return table.index_select(0, index).to(dtype)
        out = buffers.empty((len(self), self.width), dtype)
        over_rows(_gather, len(out), out.numel(), raw(table), self.index, raw(out))
        return out

    def densified(self) -> Tensor:
        """Like `dense`, but for sparse rows too, at the cost of their zeros."""
        if isinstance(self.table, SparseMatrix):
            return torch.from_numpy(self.table.to_scipy().toarray())
        return self.dense()

    def in_place(self) -> tuple[Tensor, Array]:
        """Return the dense table and the index as kernels take them: an empty index means none."""
        assert isinstance(self.table, Tensor), "sparse rows are multiplied, never made dense"
        return self.table, NO_INDEX if self.index is None else self.index


@kernel
def _gather(start: int, stop: int, table: Array, index: Array, out: Array) -> None:
    for row in range(start, stop):
        source = np.int64(index[row])
        for column in range(table.shape[1]):
            out[row, column] = narrow(load(table[source, column]), out)
