"""An exponential moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gtrain.training.optim.groups import embedding_tables


class Average:
    """An exponential moving average of the weights.

    After step T, the mean of the weights of each step t, weighted by decay ** (T - t).

    The initial weights have no share in it. A row of an embedding catches up only when it is about to
    move, so a step costs what it touches.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        tables = embedding_tables(model)
        self._live = {k: v for k, v in model.state_dict(keep_vars=True).items() if v.is_floating_point()}
        self._decay, self._steps = decay, 0
        self._means = {name: value.detach().clone() for name, value in self._live.items()}
        self._row_steps = {
            name: torch.zeros(len(value), 1, dtype=torch.int64, device=value.device)
            for name, value in self._live.items()
            if value in tables
        }

    def _new_share(self, since: Any) -> Any:
        """Return the share of weights that have stood still from step `since` + 1 until now."""
        return (1 - self._decay ** (self._steps - since)) / (1 - self._decay**self._steps)

    def _caught_up(self, name: str, rows: Tensor | slice) -> Tensor:
        share = self._new_share(self._row_steps[name][rows].double()).float()
        return self._means[name][rows].lerp(self._live[name][rows], share)

    @torch.no_grad()
    def before_step(self) -> None:
        for name, steps in self._row_steps.items():
            if self._steps and (gradient := self._live[name].grad) is not None:
                rows = gradient.coalesce().indices()[0]
                self._means[name][rows] = self._caught_up(name, rows)
                steps.index_fill_(0, rows, self._steps)  # assigning a number would copy it, and wait

    @torch.no_grad()
    def after_step(self) -> None:
        self._steps += 1
        for name, mean in self._means.items():
            if name not in self._row_steps:
                mean.lerp_(self._live[name], self._new_share(self._steps - 1))

    @torch.no_grad()
    def copy_to_model(self) -> None:
        for name, live in self._live.items() if self._steps else ():
            live.copy_(self._caught_up(name, slice(None)) if name in self._row_steps else self._means[name])

    @contextmanager
    def in_model(self) -> Iterator[None]:
        own = [value.detach().clone() for value in self._live.values()]
        try:
            self.copy_to_model()
            yield
        finally:
            for live, value in zip(self._live.values(), own, strict=True):
                live.detach().copy_(value)

    def saved(self) -> dict[str, Any]:
        return {"steps": self._steps, "means": self._means, "row_steps": self._row_steps}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._steps = saved["steps"]
        for tensors, key in ((self._means, "means"), (self._row_steps, "row_steps")):
            for name, tensor in tensors.items():
                tensor.copy_(saved[key][name])
