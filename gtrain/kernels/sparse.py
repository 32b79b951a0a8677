"""The CSR matrix that aggregation multiplies by, and that sparse features are kept in."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from gtrain.arrays import Array
from gtrain.kernels.jit import kernel
from gtrain.kernels.tensor_matrix import TensorMatrix
from gtrain.memory.transfer import send


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """A CSR matrix of numpy arrays, as the compiled kernels read it."""

    indptr: Array  # int64
    indices: Array  # int32
    values: Array  # float32
    columns: int

    @classmethod
    def from_scipy(cls, matrix: Any) -> "SparseMatrix":
        csr = matrix.tocsr()
        arrays = (csr.indptr, np.int64), (csr.indices, np.int32), (csr.data, np.float32)
        indptr, indices, values = (np.require(array, dtype, ["C", "W"]) for array, dtype in arrays)
        return cls(indptr, indices, values, csr.shape[1])

    def to_scipy(self) -> Any:
        from scipy.sparse import csr_array

        return csr_array((self.values, self.indices, self.indptr), self.shape)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indptr) - 1, self.columns

    @cached_property
    def transposition(self) -> tuple["SparseMatrix", Array]:
        """The transpose, and for each of its entries the position of that entry here."""
        indptr, indices, order = _transpose(self.indptr, self.indices, self.columns)
        return SparseMatrix(indptr, indices, self.values[order], self.shape[0]), order

    def with_values(self, values: Array) -> "SparseMatrix":
        return replace(self, values=values)

    def take(self, rows: Array) -> "SparseMatrix":
        indptr, entries = row_entries(self.indptr, rows)
        return SparseMatrix(indptr, self.indices[entries], self.values[entries], self.columns)

    def head(self, rows: int) -> "SparseMatrix":
        end = self.indptr[rows]
        return SparseMatrix(self.indptr[: rows + 1], self.indices[:end], self.values[:end], self.columns)

    def to(self, device: torch.device) -> TensorMatrix:
        indptr, indices, values = (send(array, device) for array in (self.indptr, self.indices, self.values))
        return TensorMatrix(indptr, indices, values, self.columns)


Matrix = SparseMatrix | TensorMatrix


def on_device(matrix: Matrix, device: torch.device) -> TensorMatrix:
    return matrix if isinstance(matrix, TensorMatrix) else matrix.to(device)


def entry_rows(indptr: Array) -> Array:
    """Return the row of each entry of a CSR."""
    return np.repeat(np.arange(len(indptr) - 1, dtype=np.int32), np.diff(indptr))


def indptr_of(rows: Array, count: int) -> Array:
    """Return the row pointers of entries that are sorted by `rows`."""
    return np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=count))]).astype(np.int64)


@kernel
def row_entries(indptr: Array, rows: Array) -> tuple[Array, Array]:
    """Return the row pointers of the chosen rows, and the position of each of their entries."""
    taken = np.zeros(len(rows) + 1, np.int64)
    for i in range(len(rows)):
        taken[i + 1] = taken[i] + indptr[rows[i] + 1] - indptr[rows[i]]
    entries = np.empty(taken[-1], np.int64)
    for i in range(len(rows)):
        shift = indptr[rows[i]] - taken[i]
        for position in range(taken[i], taken[i + 1]):
            entries[position] = position + shift
    return taken, entries


@kernel
def _transpose(indptr: Array, indices: Array, columns: int) -> tuple[Array, Array, Array]:
    starts = np.zeros(columns + 2, np.int64)
    for column in indices:
        starts[column + 2] += 1
    for column in range(2, columns + 2):
        starts[column] += starts[column - 1]
    rows, order = np.empty(len(indices), np.int32), np.empty(len(indices), np.int64)
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            position = starts[indices[entry] + 1]
            starts[indices[entry] + 1] += 1
            rows[position], order[position] = row, entry
    return starts[:-1], rows, order
