"""The dense matrix products of a piece of work, timed alone: by torch, into memory that is already there."""

import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from gtrain.kernels.cpu import linear

Shape = tuple[int, int, int, torch.dtype, bool]  # rows, inputs, outputs, type, and whether it is x.T @ y
ROW_STEP = 128  # oneDNN spends milliseconds on each new shape of a 16-bit product


def shapes_of(work: Callable[[], object]) -> list[Shape]:
    shapes: list[Shape] = []

    def noting(name: str) -> Any:
        real = getattr(linear, name)

        def note(x: torch.Tensor, y: torch.Tensor, *rest: Any, **options: Any) -> Any:
            rows = len(x) if x.dtype == torch.float32 else len(x) - len(x) % ROW_STEP
            shapes.append((rows, x.shape[1], y.shape[1], x.dtype, name == "transposed_product"))
            return real(x, y, *rest, **options)

        return mock.patch.object(linear, name, note)

    with noting("product"), noting("transposed_product"):
        work()
    if not shapes:
        raise RuntimeError("no product went through gtrain.kernels.linear")
    return shapes


def seconds(shapes: list[Shape]) -> float:
    """Time the second of two passes."""
    size = max(max(rows, inputs) * max(inputs, outputs) for rows, inputs, outputs, *_ in shapes)
    left, right, result = torch.rand(3, size, dtype=shapes[0][3])
    for _ in range(2):
        started = time.perf_counter()
        for rows, inputs, outputs, _, transposed in shapes:
            x = left[: rows * inputs].view(rows, inputs)
            x = x.T if transposed else x
            y = right[: x.shape[1] * outputs].view(-1, outputs)
            torch.mm(x, y, out=result[: len(x) * outputs].view(-1, outputs))
    return time.perf_counter() - started
