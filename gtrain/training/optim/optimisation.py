"""From a window's gradient to new weights: loss scaling, clipping, the optimisers and the average."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from gtrain.training.config import TrainConfig
from gtrain.training.optim.average import Average
from gtrain.training.optim.groups import make_optimisers
from gtrain.training.optim.schedule import Schedule


class Optimisation:
    """The optimisers, with their schedule, loss scaler and moving average."""

    def __init__(self, model: nn.Module, config: TrainConfig, device: torch.device, precision: str) -> None:
        self._config, self._parameters = config, list(model.parameters())
        self.optimisers, self._frozen = make_optimisers(model, config)
        self.schedule = Schedule(self.optimisers, config)
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
        self.average = None if config.ema_decay is None else Average(model, config.ema_decay)
        self.clear()

    @contextmanager
    def freezing(self) -> Iterator[None]:
        for parameter in self._frozen:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in self._frozen:
                parameter.requires_grad_(True)

    def averaged(self) -> AbstractContextManager[None]:
        """Hold the weights to validate and keep in the model."""
        return nullcontext() if self.average is None else self.average.in_model()

    def clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _with_gradients(self) -> list[torch.optim.Optimizer]:
        """The loss scaler refuses an optimiser that has none."""
        if not self.scaler.is_enabled():
            return self.optimisers
        return [
            optimiser
            for optimiser in self.optimisers
            if any(p.grad is not None for group in optimiser.param_groups for p in group["params"])
        ]

    def finish_gradient(self) -> None:
        """Unscale, and then clip."""
        for parameter in self._parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        for optimiser in self._with_gradients():
            self.scaler.unscale_(optimiser)
        if self._config.clip_value or self._config.clip_norm:
            self._clip(self._config.clip_value, self._config.clip_norm)

    def _clip(self, size: float | None, norm: float | None) -> None:
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        values = [gradient.values() if gradient.is_sparse else gradient for gradient in gradients]
        if size is not None:
            for value in values:
                value.clamp_(-size, size)
        if norm is not None:
            factor = (norm / (nn.utils.get_total_norm(values) + 1e-6)).clamp(max=1)
            for value in values:
                value.mul_(factor)

    def step(self, step: int, epochs_done: float) -> float:
        """Move the weights, and return the learning rate that was used."""
        if self.average:
            self.average.before_step()
        with self.schedule.applied(step, epochs_done) as rate:
            for optimiser in (working := self._with_gradients()):
                self.scaler.step(optimiser)
        if working:
            self.scaler.update()
        self.clear()
        self.schedule.advance("step")
        if self.average:
            self.average.after_step()
        return rate

    def saved(self) -> dict[str, Any]:
        return {
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
            "schedule": self.schedule.saved(),
            "scaler": self.scaler.state_dict(),
            "average": self.average and self.average.saved(),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        for optimiser, own in zip(self.optimisers, saved["optimisers"], strict=True):
            optimiser.load_state_dict(own)
        self.schedule.restore(saved["schedule"])
        self.scaler.load_state_dict(saved["scaler"])
        if self.average:
            self.average.restore(saved["average"])
