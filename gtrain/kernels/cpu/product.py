"""Dense products. torch's fp32 product is tuned for Intel's CPUs, so on AMD's it is done here."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gtrain.arrays import Array
from gtrain.kernels.cpu.floats import prefetch, raw
from gtrain.kernels.cpu.threads import over_rows
from gtrain.kernels.cpu.tile import COLUMNS, CPU, ROWS, copy, tile
from gtrain.kernels.jit import kernel
from gtrain.memory import buffers

_LEAST_WORK = 1 << 24  # multiply-adds; a small run should not wait for these kernels to compile
_MOST_WEIGHTS = 1 << 19  # they, or a thread's sums of their gradient, must stay in cache
_ROWS_AT_ONCE = 16 * ROWS
_WORK_OF_AN_ELEMENT = 32
_ROW_STEP = 128


def _is_ours(x: Tensor, columns: int) -> bool:
    fits = x.numel() * columns >= _LEAST_WORK and x.shape[1] * columns <= _MOST_WEIGHTS
    return fits and x.dtype == torch.float32 and CPU.startswith("znver")


def _round_rows(x: Tensor) -> int:
    """oneDNN spends milliseconds on each new shape of a 16-bit product, so it is shown few of them."""
    return len(x) if x.dtype == torch.float32 or len(x) < _ROW_STEP else len(x) - len(x) % _ROW_STEP


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Return `x @ weight + bias`, in reused memory or in the contiguous `out`."""
    out = buffers.empty((len(x), weight.shape[1]), x.dtype) if out is None else out
    if not _is_ours(x, weight.shape[1]):
        rows, weight = _round_rows(x), weight.contiguous()
        torch.mm(x[:rows], weight, out=out[:rows])
        if rows < len(x):
            torch.mm(x[-_ROW_STEP:], weight, out=out[-_ROW_STEP:])
        return out if bias is None else out.add_(bias)
    panels = torch.nn.functional.pad(weight, (0, -weight.shape[1] % COLUMNS)).unflatten(1, (-1, COLUMNS))
    base = torch.zeros(weight.shape[1]) if bias is None else bias
    work = x.numel() * weight.shape[1] // _WORK_OF_AN_ELEMENT
    over_rows(_product, len(x), work, raw(x), raw(panels.transpose(0, 1)), raw(base), raw(out))
    return out


def transposed_product(x: Tensor, y: Tensor, sums: Tensor | None = None) -> Tensor:
    """Return `x.T @ y`, for two tall matrices, and write the sums of `y`'s columns into `sums`."""
    if not _is_ours(x, y.shape[1]):
        rows = _round_rows(x)
        out = torch.mm(x[:rows].T, y[:rows], out=buffers.empty((x.shape[1], y.shape[1]), x.dtype))
        if rows < len(x):
            rest = y[-_ROW_STEP:].clone()
            rest[: rows - len(x)] = 0  # the rows that are already counted
            out.addmm_(x[-_ROW_STEP:].T, rest)
        if sums is not None:
            torch.sum(y, dim=0, out=sums)
        return out
    work = x.numel() * y.shape[1] // _WORK_OF_AN_ELEMENT
    total, *others = over_rows(_transposed_product, len(x), work, raw(x), raw(y))
    for other in others:
        total += other
    if sums is not None:
        sums.copy_(torch.from_numpy(total[-1]))
    return torch.from_numpy(total[:-1])


@kernel
def _starts(first: int, stop: int, stride: int, offset: int) -> Any:
    """Return where a tile's rows start. Past the end the last row repeats, and is written twice alike."""
    last = stop - 1
    return (
        first * stride + offset,
        min(first + 1, last) * stride + offset,
        min(first + 2, last) * stride + offset,
        min(first + 3, last) * stride + offset,
        min(first + 4, last) * stride + offset,
        min(first + 5, last) * stride + offset,
    )


@kernel
def _product(start: int, stop: int, x: Array, panels: Array, bias: Array, out: Array) -> None:
    depth, width = x.shape[1], out.shape[1]
    for first in range(start, stop, _ROWS_AT_ONCE):
        for number in range(len(panels)):
            column, panel = number * COLUMNS, panels[number]
            of_bias, columns = _starts(0, 1, 0, column), min(COLUMNS, width - column)
            for row in range(first, min(first + _ROWS_AT_ONCE, stop), ROWS):
                of_x, of_out = _starts(row, stop, depth, 0), _starts(row, stop, width, column)
                for at in of_out:
                    for line in range(0, columns, 16):
                        prefetch(out, at + line)
                tile(x, of_x, 1, panel, depth, bias, of_bias, out, of_out, columns)


@kernel
def _transposed_product(start: int, stop: int, x: Array, y: Array) -> Array:
    """The last row has the sums of `y`. Both are copied into the tiles' order: strided reads would thrash."""
    height, width = x.shape[1], y.shape[1]
    count, strips = -(-width // COLUMNS), -(-height // ROWS)
    out = _aligned((height + 1) * width).reshape(height + 1, width)
    panels = _aligned(count * _ROWS_AT_ONCE * COLUMNS).reshape(count, _ROWS_AT_ONCE, COLUMNS)
    strip, sums = _aligned(_ROWS_AT_ONCE * ROWS), out[height]
    for first in range(start, stop, _ROWS_AT_ONCE):
        depth = min(_ROWS_AT_ONCE, stop - first)
        for k in range(depth):
            for column in range(0, width, COLUMNS):
                place = column * _ROWS_AT_ONCE + k * COLUMNS
                copy(y, (first + k) * width + column, panels, place, min(COLUMNS, width - column))
            for column in range(width):
                sums[column] += y[first + k, column]
        for row in range(0, height, ROWS):
            for k in range(depth):
                copy(x, (first + k) * height + row, strip, k * ROWS, min(ROWS, height - row))
            of_strip = _starts(0, height - row, 1, 0)
            for number in range(count):
                done, column = row // ROWS * count + number, number * COLUMNS
                _fetch_share(x, first + _ROWS_AT_ONCE, done, strips * count)
                _fetch_share(y, first + _ROWS_AT_ONCE, done, strips * count)
                of_out, columns = _starts(row, height, width, column), min(COLUMNS, width - column)
                for at in of_out:
                    prefetch(out, at + ROWS * width)
                tile(strip, of_strip, ROWS, panels[number], depth, out, of_out, out, of_out, columns)
    return out


@kernel
def _aligned(size: int) -> Array:
    """Return zeros that start where a cache line does."""
    spare = np.zeros(size + 16, np.float32)
    skip = (-np.int64(spare.ctypes.data) % 64) // 4
    return spare[skip : skip + size]


@kernel
def _fetch_share(matrix: Array, first: int, share: int, shares: int) -> None:
    """Ask for one share of the next rows, so that they arrive while these are multiplied."""
    lines = _ROWS_AT_ONCE * matrix.shape[1] // (16 * shares) + 1
    for line in range(share * lines, (share + 1) * lines):
        prefetch(matrix, first * matrix.shape[1] + 16 * line)
