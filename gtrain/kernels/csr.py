"""Sparse products in plain torch, for any device. None makes a tensor of edges by features."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gtrain.kernels import backend
from gtrain.kernels.sparse import Csr, SparseMatrix


def csr_product(matrix: SparseMatrix, x: Tensor) -> Tensor:
    """Return `matrix @ x` in the type of `x`, summed in fp32, which every build of cuSPARSE and MKL takes."""
    forward, transpose = matrix.tensors(x.device, x.requires_grad and torch.is_grad_enabled())
    return _Product.apply(x.float(), forward, transpose, backend.chosen() == "torch_sparse").to(x.dtype)


class _Product(torch.autograd.Function):
    """torch's own backward pass would sort the entries on the device, at each step."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Csr, transpose: Csr | None, torch_sparse: bool) -> Tensor:
        ctx.state = transpose, torch_sparse
        return _multiply(matrix, x, torch_sparse)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        transpose, torch_sparse = ctx.state
        return _multiply(transpose, gradient, torch_sparse), None, None, None


def _multiply(matrix: Csr, x: Tensor, torch_sparse: bool) -> Tensor:
    indptr, indices, values = matrix
    shape = len(indptr) - 1, len(x)
    if not len(indices):
        return x.new_zeros(shape[0], x.shape[1])
    with torch.autocast(x.device.type, enabled=False):
        if torch_sparse:
            from torch_sparse import SparseTensor

            parts = {"rowptr": indptr.long(), "col": indices.long(), "value": values}
            return SparseTensor(**parts, sparse_sizes=shape, is_sorted=True) @ x.contiguous()
        _spend_beta_warning()
        sparse = torch.sparse_csr_tensor(*matrix, shape, device=x.device, check_invariants=False)
        return torch.mm(sparse, x.contiguous())


@cache
def _spend_beta_warning() -> None:
    """torch warns once a process that CSR tensors are in beta, which no user can act on."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.ones(1, 1, device="cpu").to_sparse_csr()
