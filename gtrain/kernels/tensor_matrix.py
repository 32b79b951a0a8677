"""A CSR matrix of tensors, and work on its rows that never makes the host wait for a device.

Its arrays may be padded: entries past `indptr[-1]` belong to no row, but hold valid columns.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from gtrain.kernels import backend

_PADDING_A_BAG = 512  # a bag is summed by one thread, so padding is cut into many

# Returns the length to give an array, from the elements that it needs and the most that it could.
Sizer = Callable[[Tensor, int], int]


def exact(needed: Tensor, most: int) -> int:
    """The `Sizer` that pads nothing. It waits for the device."""
    return int(needed)


@dataclass(frozen=True, eq=False)
class TensorMatrix:
    """A CSR matrix of tensors, as Triton and plain torch read it."""

    indptr: Tensor  # int64
    indices: Tensor  # int32
    values: Tensor | None  # float32; None averages each row
    columns: int
    shared: ClassVar[tuple[str, ...]] = ()

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indptr) - 1, self.columns

    def entry_rows(self) -> Tensor:
        return entry_rows(self.indptr, len(self.indices))

    def weights(self) -> Tensor:
        """Return `values`, written out if they are those of a mean."""
        if self.values is not None:
            return self.values
        return 1 / functional.pad(self.indptr.diff(), (0, 1), value=1)[self.entry_rows()].float()

    def with_values(self, values: Tensor) -> "TensorMatrix":
        return replace(self, values=values)

    def head(self, rows: int) -> "TensorMatrix":
        return replace(self, indptr=self.indptr[: rows + 1])

    def dense(self) -> Tensor:
        rows, columns = self.shape
        flat = torch.zeros((rows + 1) * columns, device=self.indptr.device)
        flat.index_add_(0, self.entry_rows() * columns + self.indices, self.weights())
        return flat.view(rows + 1, columns)[:rows]


def entry_rows(indptr: Tensor, entries: int) -> Tensor:
    """Return each entry's row. That of padding is the number of rows."""
    return torch.searchsorted(indptr[1:], torch.arange(entries, device=indptr.device), right=True)


def pointers(lengths: Tensor) -> Tensor:
    return functional.pad(lengths.cumsum(0), (1, 0))


def row_ranges(indptr: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return where each of `rows` starts, and its length. Row -1 is empty."""
    lows = indptr[rows.clamp(min=0)]
    return lows, indptr[rows + 1] - lows


def ranges(lows: Tensor, lengths: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the row pointers of these ranges end to end, and their numbers, cut or padded to `size`."""
    indptr = pointers(lengths)
    rows = entry_rows(indptr, size)
    numbers = torch.arange(size, device=lows.device) + (functional.pad(lows, (0, 1)) - indptr)[rows]
    return indptr.clamp(max=size), torch.where(rows < len(lows), numbers, 0)


def compacted(values: Tensor, keep: Tensor, places: Tensor, size: int, padding: int) -> Tensor:
    """Return `values[keep]`, cut or padded to `size`. `places` has the place of each that is kept."""
    out = values.new_full((size + 1,), padding)
    return out.scatter_(0, torch.where(keep, places, size).clamp(max=size), values)[:size]


def row_sums(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """Return, for each entry, the sum of `values` over its row. `rows` is what `entry_rows` gives."""
    sums = values.new_zeros(count + 1, *values.shape[1:]).index_add(0, rows, values)
    return sums.index_select(0, rows)


def row_shares(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """Return `values` divided by their row's sum, or 0 where that is 0."""
    sums = row_sums(values, rows, count)
    return values / torch.where(sums > 0, sums, 1)


def with_leading(indptr: Tensor, rows: Tensor, *pairs: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
    """Put new entries at the start of each row. Return the row pointers, and an array for each pair.

    A pair is the new entries, as many for each row, and the old ones. `rows` is what `entry_rows` gives.
    """
    count, added = pairs[0][0].shape
    indptr = indptr + added * torch.arange(count + 1, device=rows.device)
    of_new = (indptr[:-1, None] + torch.arange(added, device=rows.device)).flatten()
    of_old = torch.arange(len(rows), device=rows.device) + added * (rows + 1).clamp(max=count)
    places = torch.cat([of_new, of_old])
    joined = (torch.cat([new.flatten().to(old.dtype), old]) for new, old in pairs)
    return indptr, *(torch.empty_like(both).scatter_(0, places, both) for both in joined)


def sparse_rows(rows: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """Return the sparse gradient of an embedding that has `values` at `rows`."""
    with warnings.catch_warnings():  # torch 2.11 and 2.12 warn of the checks even when told to skip them
        warnings.filterwarnings("ignore", "Sparse invariant checks")
        return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False)


def product(matrix: TensorMatrix, x: Tensor) -> Tensor:
    """Return `matrix @ x` for fp32 `x`, with gradients for `x` and the values, and no row for each entry."""
    (rows, _), entries = matrix.shape, len(matrix.indices)
    if not entries:
        return x[:0].sum(dim=0).repeat(rows, 1)  # zeros that `x` has a gradient through
    with torch.autocast(x.device.type, enabled=False):
        if backend.chosen() == "torch_sparse":
            from torch_sparse import SparseTensor

            end = int(matrix.indptr[-1])
            parts = {"col": matrix.indices[:end].long(), "value": matrix.weights()[:end]}
            sparse = SparseTensor(rowptr=matrix.indptr, **parts, sparse_sizes=(rows, len(x)), is_sorted=True)
            return sparse @ x.contiguous()
        of_padding = matrix.indptr[-1] + torch.arange(0, entries, _PADDING_A_BAG, device=x.device)
        starts = torch.cat([matrix.indptr[:-1], of_padding.clamp(max=entries)]).to(matrix.indices.dtype)
        mode = "mean" if matrix.values is None else "sum"
        bags = functional.embedding_bag(
            matrix.indices, x.contiguous(), starts, mode=mode, per_sample_weights=matrix.values
        )
    return bags[:rows]
