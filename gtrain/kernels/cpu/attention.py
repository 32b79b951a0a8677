"""Edge softmax and aggregation in one pass. An edge holds a weight for each head, never a feature row."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gtrain.arrays import Array
from gtrain.kernels.cpu.floats import load, narrow, prefetch, raw
from gtrain.kernels.cpu.threads import over_rows
from gtrain.kernels.jit import kernel
from gtrain.kernels.operands import SLOPE
from gtrain.memory import buffers

_LOOK_AHEAD = 4  # entries


class Attend(torch.autograd.Function):
    """Graph attention on the CPU, with its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, added: Tensor, structure: tuple[Any, ...]) -> Tensor:
        matrix, index, kinds, kept = structure
        rows, heads, entries = matrix.shape[0], added.shape[1], len(matrix.indices)
        shares = buffers.empty((entries, heads), torch.float32).numpy()
        out = buffers.empty((rows, x.shape[1] - 2 * heads), x.dtype)
        edges = matrix.indptr, matrix.indices, matrix.values, kinds, raw(added), kept
        over_rows(_forward, rows, entries * x.shape[1], *edges, raw(x), index, shares, raw(out))
        ctx.save_for_backward(x, added)
        ctx.state = matrix, kinds, kept, shares
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, added), (matrix, kinds, kept, shares) = ctx.saved_tensors, ctx.state
        work, incoming = len(shares) * x.shape[1], raw(gradient)
        of_scores, out = buffers.empty(shares.shape, torch.float32), buffers.empty(x.shape, x.dtype)
        edges = matrix.indptr, matrix.indices, kinds, raw(added), kept, shares
        over_rows(_score_gradients, matrix.shape[0], work, *edges, raw(x), incoming, raw(of_scores))
        transpose, order = matrix.transposition
        back = transpose.indptr, transpose.indices, order, matrix.indptr, kept, shares
        over_rows(_source_gradients, len(x), work, *back, raw(of_scores), incoming, raw(out))
        of_added = torch.zeros_like(added).index_add_(0, torch.from_numpy(kinds), of_scores[: len(kinds)])
        return out, of_added, None


@kernel
def _score(x: Array, source: Any, row: Any, head: int, entry: int, kinds: Array, added: Array) -> Any:
    heads = added.shape[1]
    score = load(x[source, x.shape[1] - 2 * heads + head]) + load(x[row, x.shape[1] - heads + head])
    return score + added[kinds[entry], head] if len(kinds) else score


@kernel
def _fetch_row(x: Array, row: Any) -> None:
    for line in range(0, x.shape[1], 64 // x.itemsize):
        prefetch(x, row * x.shape[1] + line)


@kernel
def _forward(
    start: int,
    stop: int,
    indptr: Array,
    indices: Array,
    priors: Array,
    kinds: Array,
    added: Array,
    kept: Array,
    x: Array,
    index: Array,
    shares: Array,
    out: Array,
) -> None:
    heads, indexed, last = added.shape[1], len(index) > 0, indptr[stop] - 1
    width = np.uint64(out.shape[1] // heads)
    total, top = np.empty((heads, width), np.float32), np.empty(heads, np.float32)
    sums = np.empty(heads, np.float32)
    for row in range(start, stop):
        own = np.int64(index[row]) if indexed else row
        top[:], sums[:], total[:] = -np.inf, 0, 0
        for entry in range(indptr[row], indptr[row + 1]):
            source, soon = np.int64(indices[entry]), np.int64(indices[min(entry + _LOOK_AHEAD, last)])
            if indexed:
                source, soon = np.int64(index[source]), np.int64(index[soon])
            _fetch_row(x, soon)
            for head in range(heads):
                score = _score(x, source, own, head, entry, kinds, added)
                shares[entry, head] = score = max(score, np.float32(SLOPE) * score)
                top[head] = max(top[head], score)
        for entry in range(indptr[row], indptr[row + 1]):
            for head in range(heads):
                shares[entry, head] = priors[entry] * np.exp(shares[entry, head] - top[head])
                sums[head] += shares[entry, head]
        for entry in range(indptr[row], indptr[row + 1]):
            source = np.int64(index[indices[entry]] if indexed else indices[entry])
            for head in range(heads):
                shares[entry, head] /= sums[head]
                weight = shares[entry, head] * (kept[entry, head] if len(kept) else np.float32(1))
                for column in range(width):
                    total[head, column] += weight * load(x[source, np.uint64(head) * width + column])
        for head in range(heads):
            for column in range(width):
                out[row, np.uint64(head) * width + column] = narrow(total[head, column], out)


@kernel
def _score_gradients(
    start: int,
    stop: int,
    indptr: Array,
    indices: Array,
    kinds: Array,
    added: Array,
    kept: Array,
    shares: Array,
    x: Array,
    gradient: Array,
    of_scores: Array,
) -> None:
    heads, last = added.shape[1], indptr[stop] - 1
    width, expected = np.uint64(gradient.shape[1] // heads), np.empty(heads, np.float32)
    for row in range(start, stop):
        expected[:] = 0
        for entry in range(indptr[row], indptr[row + 1]):
            source = np.int64(indices[entry])
            _fetch_row(x, np.int64(indices[min(entry + _LOOK_AHEAD, last)]))
            for head in range(heads):
                dot, first = np.float32(0), np.uint64(head) * width
                for column in range(width):
                    dot += load(gradient[row, first + column]) * load(x[source, first + column])
                of_scores[entry, head] = dot * (kept[entry, head] if len(kept) else np.float32(1))
                expected[head] += shares[entry, head] * of_scores[entry, head]
        for entry in range(indptr[row], indptr[row + 1]):
            for head in range(heads):
                rising = _score(x, np.int64(indices[entry]), row, head, entry, kinds, added) > 0
                slope = np.float32(1 if rising else SLOPE)
                of_scores[entry, head] = (
                    slope * shares[entry, head] * (of_scores[entry, head] - expected[head])
                )


@kernel
def _source_gradients(
    start: int,
    stop: int,
    indptr: Array,
    rows: Array,
    order: Array,
    forward_indptr: Array,
    kept: Array,
    shares: Array,
    of_scores: Array,
    gradient: Array,
    out: Array,
) -> None:
    heads, last = shares.shape[1], indptr[stop] - 1
    width, values = np.uint64(gradient.shape[1] // heads), gradient.shape[1]
    total = np.empty(out.shape[1], np.float32)
    for source in range(start, stop):
        total[:] = 0
        for place in range(indptr[source], indptr[source + 1]):
            row, entry = np.int64(rows[place]), order[place]
            _fetch_row(gradient, np.int64(rows[min(place + _LOOK_AHEAD, last)]))
            for head in range(heads):
                weight = shares[entry, head] * (kept[entry, head] if len(kept) else np.float32(1))
                first = np.uint64(head) * width
                for column in range(width):
                    total[first + column] += weight * load(gradient[row, first + column])
                total[values + head] += of_scores[entry, head]
        if source < len(gradient):
            for entry in range(forward_indptr[source], forward_indptr[source + 1]):
                for head in range(heads):
                    total[values + heads + head] += of_scores[entry, head]
        for column in range(len(total)):
            out[source, column] = narrow(total[column], out)
