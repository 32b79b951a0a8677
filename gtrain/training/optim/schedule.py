"""The learning rate over time: warm-up, and a schedule stepped by epoch, step or validation loss."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from gtrain.errors import InputError
from gtrain.training.config import TrainConfig
from gtrain.training.optim.groups import build, find_factory

# Functions of the share of `epoch_max` that is done, so that raising it on resuming stretches them.
_SHAPES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
}


class Schedule:
    """The learning rate schedule.

    A torch schedule drives the first optimiser. The embeddings' follows it in proportion.
    """

    def __init__(self, optimisers: Sequence[Optimizer], config: TrainConfig) -> None:
        self._optimisers, self._config = optimisers, config
        self._first_lr = self._leading_lr()
        self._shape = _SHAPES.get(config.schedule) if isinstance(config.schedule, str) else None
        if config.schedule_options and (self._shape or config.schedule == "plateau"):
            raise InputError(f"train.schedule={config.schedule} takes no train.schedule_options.")
        self._torch = None if self._shape else _torch_schedule(optimisers[0], config)
        by_step = self._shape or isinstance(self._torch, OneCycleLR | CyclicLR)
        self.unit: str = config.schedule_unit or ("step" if by_step else "epoch")
        if isinstance(self._torch, ReduceLROnPlateau):
            self.unit = "validation"

    def _leading_lr(self) -> float:
        return float(self._optimisers[0].param_groups[0]["lr"])

    @contextmanager
    def applied(self, step: int, epochs_done: float) -> Iterator[float]:
        """Set the rates for one step, and yield the first. torch's schedule never sees them changed."""
        factor = self._factor(step, epochs_done)
        factors = factor, factor * self._leading_lr() / self._first_lr
        groups = [
            (g, g["lr"], f) for o, f in zip(self._optimisers, factors, strict=False) for g in o.param_groups
        ]
        for group, rate, times in groups:
            group["lr"] = rate * times
        try:
            yield self._leading_lr()
        finally:
            for group, rate, _ in groups:
                group["lr"] = rate

    def _factor(self, step: int, epochs_done: float) -> float:
        config = self._config
        warmth = min(1.0, (step + 1) / max(1, config.warmup_steps))
        if self._shape is None:
            return warmth
        done = (epochs_done if self.unit == "step" else math.floor(epochs_done)) / config.epoch_max
        floor = min(1.0, config.lr_min / self._first_lr)
        return warmth * (1 - (1 - floor) * (1 - self._shape(done)))

    def advance(self, unit: str, *loss: float) -> None:
        if self._torch is not None and unit == self.unit:
            self._torch.step(*loss)

    def saved(self) -> dict[str, Any]:
        return {} if self._torch is None else self._torch.state_dict()

    def restore(self, saved: Mapping[str, Any]) -> None:
        if self._torch is not None:
            self._torch.load_state_dict(dict(saved))


def _torch_schedule(optimiser: Optimizer, config: TrainConfig) -> Any:
    if config.schedule != "plateau":
        own = ["plateau", *_SHAPES]
        factory = find_factory(config.schedule, "train.schedule", lr_scheduler, LRScheduler, own)
        return build(factory, optimiser, config.schedule_options, "train.schedule", LRScheduler)
    if config.lr_factor == 1:
        return None
    return ReduceLROnPlateau(
        optimiser,
        factor=config.lr_factor,
        patience=config.lr_patience,
        cooldown=config.lr_cooldown,
        min_lr=config.lr_min,
        threshold=0 if config.evaluate else 1e-4,  # it is relative, so a negated score would always pass it
    )
