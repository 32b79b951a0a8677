"""Triton's kernels and their plain-torch twins, against dense formulas and the host's draws."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from gtrain.dataloaders.labor import _pick_lowest
from gtrain.dataloaders.neighbor import drawn_starts, pick_uniformly
from gtrain.kernels import cuda, ops
from gtrain.kernels.jit import NO_INDEX
from gtrain.kernels.operands import AttentionEdges, Root
from gtrain.kernels.ops import activate, aggregate, attend
from gtrain.kernels.rows import Rows
from gtrain.kernels.tensor_matrix import TensorMatrix, exact
from tests.devices.cases import run

both = pytest.mark.parametrize("on", [True, False], ids=["triton", "twin"])
LENGTHS, COLUMNS, PADDING = [3, 0, 19, 1, 8], 9, 5


def padded_matrix(device, weighted, lengths=LENGTHS):
    """Return a matrix with repeated columns and padding, and its real entries' rows and columns."""
    rows = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(device)
    indices = torch.randint(COLUMNS, (len(rows) + PADDING,), dtype=torch.int32, device=device)
    values = torch.rand(len(indices), device=device) + 0.1 if weighted else None
    indptr = torch.tensor(np.cumsum([0, *lengths]), device=device)
    return TensorMatrix(indptr, indices, values, COLUMNS), rows, indices[: len(rows)].long()


def check(function, formula, inputs, tolerance=2e-5):
    results = []
    for work in (function, formula):
        leaves = [x.clone().requires_grad_() for x in inputs]
        out = work(*leaves).float()
        direction = torch.arange(out.numel(), device=out.device).view_as(out).sin()
        results.append([out, *(g.float() for g in torch.autograd.grad((out * direction).sum(), leaves))])
    for ours, theirs in zip(*results, strict=True):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=tolerance * max(1, float(theirs.detach().abs().max()))
        )


@both
@pytest.mark.parametrize(("weighted", "width"), [(False, 6), (True, 300)])
@pytest.mark.parametrize("root", Root)
def test_aggregate(device, triton, on, root, weighted, width):
    triton(on)
    matrix, rows, columns = padded_matrix(device, weighted)
    values = matrix.values[: len(rows)] if weighted else 1 / torch.tensor(LENGTHS, device=device)[rows]
    dense = torch.zeros(matrix.shape, device=device).index_put_((rows, columns), values, accumulate=True)

    def formula(x):
        if root == Root.ADDED:
            return dense @ x[:, :width] + x[:5, width:]
        return torch.cat([dense @ x, x[:5]], dim=1) if root == Root.BESIDE else dense @ x

    table, index = (
        torch.randn(20, 2 * width, device=device),
        torch.randperm(20, device=device)[:COLUMNS].int(),
    )
    check(lambda x: aggregate(matrix, Rows(x), root), formula, [table[:COLUMNS]])
    for stored in (table, table.half()):
        found = aggregate(matrix, Rows(stored, index), root)
        torch.testing.assert_close(found, formula(stored[index].float()), atol=1e-4, rtol=1e-4)


@both
@pytest.mark.parametrize(("heads", "width", "dropout", "kinds"), [(1, 5, 0.0, False), (3, 8, 0.4, True)])
def test_attend(device, triton, on, heads, width, dropout, kinds):
    triton(on)
    matrix, rows, columns = padded_matrix(device, True, [3, 2, 19, 1, 8])
    matrix.values[1] = 0  # as a graph's own self-loop has
    edges = AttentionEdges(matrix, torch.randint(4, matrix.indices.shape, dtype=torch.int32, device=device))

    def ours(x, added, index=None):
        torch.manual_seed(1)
        return attend(edges, Rows(x, index), heads, dropout, added if kinds else None) + 0 * added.sum()

    def formula(x, added):
        torch.manual_seed(1)
        kept = (torch.rand(len(matrix.indices), heads, device=device) >= dropout)[: len(rows)] / (1 - dropout)
        values, as_source, as_row = x.split([heads * width, heads, heads], dim=1)
        scores = as_source[columns] + as_row[rows] + kinds * added[edges.kinds[: len(rows)]]
        scores = functional.leaky_relu(scores, 0.2) + matrix.values[: len(rows), None].log()
        weights = torch.cat([scores[rows == row].softmax(dim=0) for row in range(5)]) * kept
        messages = (values[columns].view(-1, heads, width) * weights[..., None]).flatten(1)
        return x.new_zeros(5, heads * width).index_add(0, rows, messages)

    table, added = torch.randn(20, heads * (width + 2), device=device), torch.randn(4, heads, device=device)
    check(ours, formula, [table[:COLUMNS], added])
    index = torch.randperm(20, device=device)[:COLUMNS].int()
    torch.testing.assert_close(
        ours(1e3 * table, added, index), formula(1e3 * table[index], added), atol=2, rtol=0
    )


@pytest.mark.parametrize(("standardise", "width"), [(True, 256), (True, 47), (False, 47)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 3e-2)])
def test_activate(device, triton, standardise, width, dtype, tolerance):
    def with_triton(on):
        return lambda *inputs: triton(on) or activate(*inputs, standardise=standardise, dropout=0.0)

    inputs = [torch.randn(37, width).to(dtype), torch.rand(width) + 0.5, torch.randn(width)]
    check(with_triton(True), with_triton(False), [x.to(device) for x in inputs], tolerance)


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_dropout_is_even_new_each_time_and_the_same_backward(device, triton, dropout):
    triton(True)
    x, ones = torch.ones(2000, 32, device=device, requires_grad=True), torch.ones(32, device=device)
    out, again = (activate(x, ones, 0 * ones, standardise=False, dropout=dropout) for _ in range(2))
    out.sum().backward()
    torch.testing.assert_close(x.grad, out)
    assert out.unique().tolist() == pytest.approx([0, 1 / (1 - dropout)])
    assert ((out == 0).float().mean(dim=0) - dropout).abs().max() < 0.045
    assert (torch.corrcoef(torch.cat([out, again], 1).detach().T).cpu() - torch.eye(64)).abs().max() < 0.11
    assert activate(x[:1] * torch.nan, ones, ones, standardise=True, dropout=dropout).isnan().any()


@both
@pytest.mark.parametrize("fanouts", [[1], [5], [15], [3, -1, 0]], ids=str)
def test_draws_are_the_hosts(device, triton, on, fanouts):
    triton(on)
    rng, seed = np.random.default_rng(0), (1 << 63) - 12345
    sizes = np.array([0, 1, 4, 5, 6, 14, 64, 65, 300, 2, 16, 7])
    lows, starts = np.cumsum(sizes) - sizes, drawn_starts(sizes, np.resize(fanouts, len(sizes)))
    sources, relations = (
        rng.permutation(sizes.sum()).astype(np.int32),
        rng.integers(3, size=sizes.sum(), dtype=np.int32),
    )
    runs = [torch.from_numpy(array).to(device) for array in (lows, sizes, starts, np.array([seed]))]
    for room in (starts[-1] + 3, starts[-1] - 3):
        room, real = int(room), min(room, starts[-1])
        found = ops.pick_uniformly(*runs, room, max(fanouts), -1 in fanouts)
        assert found.tolist() == [
            *pick_uniformly(lows, lows + sizes, starts, seed)[:real],
            *[0] * (room - real),
        ]
        for kinds in (None, relations):
            given = [None if its is None else torch.from_numpy(its).to(device) for its in (sources, kinds)]
            expected = _pick_lowest(
                sources, NO_INDEX if kinds is None else kinds, lows, lows + sizes, starts, seed
            )
            assert ops.pick_lowest(*runs, room, *given, exact).tolist() == [
                *expected[:real],
                *[0] * (room - real),
            ]


@pytest.mark.parametrize("kernel", ["gather", "scatter"])  # of the forward pass, and of the backward one
def test_a_run_goes_on_without_a_kernel_that_does_not_compile(device, triton, monkeypatch, caplog, kernel):
    class Broken:
        def __getitem__(self, grid):
            raise RuntimeError("Failed to find C compiler.")

    triton(False)
    expected = run("sage plain", device=device, epoch_max=1, val_every=0)
    triton(True)
    monkeypatch.setattr(f"gtrain.kernels.cuda.aggregate.{kernel}", Broken())
    found = run("sage plain", device=device, epoch_max=1, val_every=0)
    assert found.column("train_loss") == pytest.approx(expected.column("train_loss"), rel=1e-4)
    assert caplog.text.count("Failed to find C compiler") == 1
    cuda._failures.clear()


def test_the_kernels_compile_for_a_gpu():
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("triton_compile.py")
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(set(done.stdout.split())) == 8 and not done.stderr
