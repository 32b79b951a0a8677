"""Each compiled kernel gives its plain-torch twin's values and gradients."""

import sys

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from gtrain import InputError
from gtrain.kernels import backend, operands, ops
from gtrain.kernels.cpu.product import product, transposed_product
from gtrain.kernels.operands import Root
from gtrain.kernels.ops import activate, aggregate, linear, moments, segment_linear
from gtrain.kernels.rows import Rows
from gtrain.kernels.sparse import SparseMatrix

PRECISIONS = {torch.float32: 2e-5, torch.bfloat16: 3e-2}
dtypes = pytest.mark.parametrize("dtype", PRECISIONS, ids=["fp32", "bf16"])
seeds, widths = st.integers(0, 10**6), st.integers(1, 70)


def random_matrix(seed, rows=30, columns=45, loops=False):
    rng = np.random.default_rng(seed)
    dense = rng.uniform(0.1, 2, (rows, columns)) * (rng.random((rows, columns)) < rng.random((rows, 1)) ** 3)
    return SparseMatrix.from_scipy(scipy.sparse.csr_array(dense + loops * np.eye(rows, columns)))


def results(function, inputs, chosen, dtype):
    inputs = [x.clone().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    with backend.using(chosen), torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        out = function(*inputs)
    assert out.dtype == dtype
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(2))
    return [out, *torch.autograd.grad((out * direction).sum(), inputs)]


def check(function, inputs, dtype=torch.float32, twin="torch"):
    pairs = zip(results(function, inputs, "auto", dtype), results(function, inputs, twin, dtype), strict=True)
    for ours, theirs in pairs:
        tolerance = PRECISIONS[dtype] * max(1.0, float(theirs.detach().abs().max()))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@dtypes
@pytest.mark.parametrize("root", Root)
@given(seeds, widths)
def test_aggregate(dtype, root, seed, width):
    matrix = random_matrix(seed)
    check(lambda x: aggregate(matrix, Rows(x), root), [torch.randn(45, 2 * width).to(dtype)], dtype)


@pytest.mark.parametrize("root", Root)
def test_torch_sparse_back_end(root):
    pytest.importorskip("torch_sparse", reason="the sparse extra is not installed")
    matrix = random_matrix(0)
    check(lambda x: aggregate(matrix, Rows(x), root), [torch.randn(45, 8)], twin="torch_sparse")


def test_a_missing_extra_is_bad_input(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_sparse", None)
    with pytest.raises(InputError, match=r"torch-sparse and torch-scatter"), backend.using("torch_sparse"):
        pass


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
def test_rows_are_read_where_they_lie(stored):
    matrix, table = random_matrix(1), torch.randn(200, 9).to(stored)
    table[:, 0] *= 1e-6  # subnormal in fp16
    index = np.random.default_rng(0).permutation(200)[:45].astype(np.int32)
    x = table[index].float()
    assert torch.equal(Rows(table, index).dense(), x)
    expected = torch.cat([torch.from_numpy(matrix.to_scipy().toarray()) @ x, x[:30]], dim=1)
    torch.testing.assert_close(aggregate(matrix, Rows(table, index), Root.BESIDE), expected)


@dtypes
@pytest.mark.parametrize("standardise", [False, True])
@given(st.integers(4, 70))
def test_activate(dtype, standardise, width):
    inputs = [torch.randn(20, width).to(dtype), torch.rand(width) + 0.5, torch.randn(width)]
    check(lambda *inputs: activate(*inputs, standardise=standardise, dropout=0.0), inputs, dtype)


@dtypes
@given(st.integers(2, 50), widths)
def test_moments(dtype, rows, width):
    check(lambda x: torch.stack(moments(x)).to(dtype), [(torch.randn(rows, width) + 3).to(dtype)], dtype)


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_dropout_is_even_and_the_same_backward(dropout):
    x, ones = torch.ones(4000, 64, requires_grad=True), torch.ones(64)
    out = activate(x, ones, 0 * ones, standardise=False, dropout=dropout)
    out.sum().backward()
    assert torch.equal(x.grad, out)
    assert out.unique().tolist() == pytest.approx([0, 1 / (1 - dropout)])
    assert ((out == 0).float().mean(dim=0) - dropout).abs().max() < 0.035
    assert (torch.corrcoef(out.detach().T) - torch.eye(64)).abs().max() < 0.08
    assert not torch.equal(out, activate(x, ones, 0 * ones, standardise=False, dropout=dropout))


@pytest.mark.parametrize("standardise", [False, True])
def test_activation_does_not_hide_nan(standardise):
    x = torch.tensor([[1.0, float("nan"), -1.0]])
    assert activate(x, torch.ones(3), torch.zeros(3), standardise=standardise, dropout=0.0).isnan().any()


@dtypes
@pytest.mark.parametrize("dropout", [0.0, 0.4])
@given(seeds, widths, st.integers(1, 4))
def test_attention(dtype, dropout, seed, width, heads):
    matrix = random_matrix(seed, loops=True)
    kinds = np.random.default_rng(seed).integers(5, size=len(matrix.indices), dtype=np.int32)
    x = torch.randn(45, heads * (width + 2)).to(dtype)
    check(lambda x: ops.attend(operands.AttentionEdges(matrix), Rows(x), heads, dropout), [x], dtype)
    inputs, links = [x, torch.randn(5, heads)], operands.AttentionEdges(matrix, kinds)
    check(lambda x, added: ops.attend(links, Rows(x), heads, dropout, added), inputs, dtype)


def test_attention_survives_huge_scores():
    matrix = random_matrix(3, loops=True)
    assert (
        ops.attend(operands.AttentionEdges(matrix), Rows(1e4 * torch.randn(45, 6)), 1, 0.0).isfinite().all()
    )


@dtypes
def test_linear_maps(dtype):
    x, matrix = torch.randn(45, 11).to(dtype), random_matrix(2)
    check(linear, [x, torch.randn(11, 6), torch.randn(6)], dtype)
    check(lambda *weights: linear(Rows(matrix), *weights), [torch.randn(45, 6), torch.randn(6)], dtype)
    check(lambda x, weights: segment_linear(x, weights, [1, 30, 14]), [x, torch.randn(3, 11, 6)], dtype)


@given(st.integers(1, 250), st.integers(1, 40), st.integers(1, 150))
def test_own_product_at_any_shape(rows, inputs, outputs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gtrain.kernels.cpu.product._is_ours", lambda *_: True)
        check(linear, [torch.randn(rows, inputs), torch.randn(inputs, outputs), torch.randn(outputs)])


@pytest.mark.parametrize("rows", [127, 128, 129, 255, 300])
def test_half_products_count_each_row_once_whatever_their_number(rows):
    x, y = (torch.randint(-1, 2, (rows, width)).bfloat16() for width in (5, 3))  # whole sums are exact
    assert torch.equal(transposed_product(x, y).float(), x.float().T @ y.float())
    assert torch.equal(product(x, x[:5]).float(), x.float() @ x[:5].float())


def test_threads_share_the_rows(monkeypatch):
    monkeypatch.setattr("gtrain.kernels.cpu.threads._WORK_PER_PART", 1)
    monkeypatch.setattr("gtrain.kernels.cpu.product._is_ours", lambda *_: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    matrix = random_matrix(4, loops=True)

    def chain(x, weight, scale, shift):
        attended = ops.attend(operands.AttentionEdges(matrix), Rows(linear(x, weight)), 2, 0.0)
        return activate(attended + aggregate(matrix, Rows(x)), scale, shift, standardise=True, dropout=0.0)

    check(chain, [torch.randn(45, 8), torch.randn(8, 12), torch.randn(8), torch.randn(8)])
