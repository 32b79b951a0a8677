"""Adam for embeddings, which moves only the rows that a window touched."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gtrain.arrays import Array
from gtrain.kernels import backend
from gtrain.kernels.cpu.floats import raw
from gtrain.kernels.cpu.threads import over_rows
from gtrain.kernels.jit import kernel
from gtrain.memory import transfer

_FIRST, _SECOND, _EPSILON = 0.9, 0.999, 1e-8


class RowAdam(torch.optim.Optimizer):
    """Adam for embeddings, which steps only the rows that have a gradient.

    Each row has its own count of steps, so a rarely seen node's first update is as large as any.
    """

    def __init__(
        self, tables: Iterable[Any], lr: float, weight_decay: float = 0.0, *, decoupled: bool = False
    ) -> None:
        super().__init__(
            tables, {"lr": lr, "weight_decay": weight_decay, "decoupled_weight_decay": decoupled}
        )
        # The loss scaler then sets `found_inf` for each step, where it would wait for the device to read it.
        self._step_supports_amp_scaling = transfer.is_remote(self.param_groups[0]["params"][0].device)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for table in group["params"]:
                if table.grad is not None:
                    self._update(table, table.grad.coalesce(), group)

    def _update(self, table: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        lr, decay = float(group["lr"]), float(group["weight_decay"])
        if not (state := self.state[table]):
            state["first"], state["second"] = torch.zeros_like(table), torch.zeros_like(table)
            state["steps"] = table.new_zeros(len(table), 1)
        rows, values = gradient.indices()[0], gradient.values()
        overflow: Tensor | None = getattr(self, "found_inf", None)  # gradients are unscaled by now
        changed = table, state["first"], state["second"], state["steps"]
        before = [] if overflow is None else [tensor[rows] for tensor in changed]
        if decay and group["decoupled_weight_decay"]:  # as in AdamW
            table[rows] *= 1 - lr * decay
            decay = 0.0
        if backend.compiled(table.device):
            arrays = rows.numpy(), *map(raw, (values, *changed))
            over_rows(_update, len(rows), 4 * values.numel(), *arrays, lr, decay)
        else:
            _update_twin(rows, values, *changed, lr, decay)
        if overflow is not None:
            for tensor, old in zip(changed, before, strict=True):
                tensor[rows] = torch.where(overflow > 0, old, tensor[rows])


def _update_twin(
    rows: Tensor,
    values: Tensor,
    table: Tensor,
    first: Tensor,
    second: Tensor,
    steps: Tensor,
    lr: float,
    decay: float,
) -> None:
    values = values + decay * table[rows]
    steps[rows] = taken = steps[rows] + 1
    first[rows] = mean = first[rows].lerp(values, 1 - _FIRST)
    second[rows] = square = second[rows].lerp(values.square(), 1 - _SECOND)
    table[rows] -= lr * mean / (1 - _FIRST**taken) / ((square / (1 - _SECOND**taken)).sqrt() + _EPSILON)


@kernel
def _update(
    start: int,
    stop: int,
    rows: Array,
    values: Array,
    table: Array,
    first: Array,
    second: Array,
    steps: Array,
    lr: float,
    decay: float,
) -> None:
    for i in range(start, stop):
        row = rows[i]
        steps[row, 0] += 1
        size = np.float32(lr / (1 - _FIRST ** steps[row, 0]))
        correction = np.float32(1 / (1 - _SECOND ** steps[row, 0]))
        for column in range(table.shape[1]):
            value = values[i, column] + np.float32(decay) * table[row, column]
            first[row, column] += np.float32(1 - _FIRST) * (value - first[row, column])
            second[row, column] += np.float32(1 - _SECOND) * (value * value - second[row, column])
            root = np.sqrt(second[row, column] * correction) + np.float32(_EPSILON)
            table[row, column] -= size * first[row, column] / root
