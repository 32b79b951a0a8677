"""Where a run stands. Callbacks are handed this, and a checkpoint holds it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from gtrain.distributed.ranks import ALONE, Ranks
from gtrain.graph.batch import Batch
from gtrain.models.model import Model
from gtrain.training.config import LIMITS, TrainConfig
from gtrain.training.optim.optimisation import Optimisation

_PLAIN = ("epoch", "batch", "step", "seconds", "history", "row", "scores", "extra", "validated_step")


class Tally:
    """The summed loss and right answers of a batch, window or epoch. They stay on a device until read."""

    def __init__(self, loss: float = 0.0, correct: int = 0, count: int = 0) -> None:
        self._loss, self._correct, self.count = loss, correct, count
        self.unread: list[tuple[int, Tensor]] = []  # a batch's number, and its loss and correct nodes

    @classmethod
    def on_device(cls, batch: int, sums: Tensor, count: int) -> "Tally":
        tally = cls(count=count)
        tally.unread.append((batch, sums))
        return tally

    @property
    def loss(self) -> float:
        self.read()
        return self._loss

    @property
    def correct(self) -> int:
        self.read()
        return self._correct

    def add(self, other: "Tally") -> None:
        self._loss += other._loss
        self._correct += other._correct
        self.count += other.count
        self.unread += other.unread

    def read(self) -> None:
        """Wait for the device, and refuse a loss that is not finite."""
        if not self.unread:
            return
        batches, sums = zip(*self.unread, strict=True)
        losses, correct = torch.stack(sums, dim=1).tolist()
        for batch, loss in zip(batches, losses, strict=True):
            if not math.isfinite(loss):
                raise FloatingPointError(f"The loss of batch {batch} was {loss}.")
        self._loss += sum(losses)
        self._correct += int(sum(correct))
        self.unread = []

    def saved(self) -> dict[str, Any]:
        return {"loss": self.loss, "correct": self.correct, "count": self.count}


@dataclass
class Stopper:
    """Early stopping: tracks the best validation score, and the validations since."""

    patience: int
    epoch_min: int
    lower_is_better: bool
    best: float | None = None
    best_epoch: int = 0
    stale: int = 0  # validations since the best

    def record(self, epoch: int, score: float) -> bool:
        """Note a validation, and tell whether it is the best so far."""
        gained = self.best is None or (score < self.best if self.lower_is_better else score > self.best)
        if gained:
            self.best, self.best_epoch = score, epoch
        self.stale = 0 if gained else self.stale + 1
        return gained

    def should_stop(self, epoch: int) -> bool:
        return epoch >= self.epoch_min and self.stale >= self.patience


@dataclass(eq=False)
class State:
    """What training has done so far, and what it works on."""

    net: Model  # what gtrain calls; `model` is the module that users see
    config: TrainConfig
    optimisation: Optimisation
    stopper: Stopper
    memory: int | None = None
    ranks: Ranks = ALONE
    epoch: int = 0  # from 1
    batch: int = 0  # done in this epoch, by all ranks
    batches: int = 0  # in this epoch
    step: int = 0  # optimiser steps done in the run
    seconds: float = 0.0  # of training and validation, over all resumptions
    current: Batch | None = None  # set during the batch hooks
    latest: Tally = field(default_factory=Tally)  # of the last batch that had labels
    scores: dict[str, float] = field(default_factory=dict)  # of the last validation
    row: dict[str, Any] = field(default_factory=dict)  # this epoch's line of the history, as it grows
    history: list[dict[str, Any]] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)  # for callbacks: saved with each checkpoint
    stop_reason: str | None = None
    error: BaseException | None = None  # what ended the run, for `on_train_end`
    tally: Tally = field(default_factory=Tally)
    validated_step: int = 0
    best_weights: dict[str, Tensor] | None = None
    batch_bytes: int | None = None  # a batch that needs more is split
    consistent: bool = True  # false while a checkpoint would catch a change half made

    def stop(self, reason: str = "a callback asked for it") -> None:
        """End the run after the current step. It is validated and finished like any other."""
        self.stop_reason = self.stop_reason or reason

    def share_stop(self) -> None:
        """Stop all ranks if any has a reason to stop."""
        self.stop_reason = next(filter(None, self.ranks.gather("the stop decision", self.stop_reason)), None)

    @property
    def model(self) -> nn.Module:
        return self.net.module

    @property
    def loss(self) -> float | None:
        """The mean over the last batch that had labels. Reading it waits for a GPU."""
        return self.latest.loss / self.latest.count if self.latest.count else None

    @property
    def rank(self) -> int:
        return self.ranks.rank

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return self.optimisation.optimisers

    @property
    def in_epoch(self) -> bool:
        return len(self.history) < self.epoch

    @property
    def best_epoch(self) -> int:
        return self.stopper.best_epoch or self.epoch

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Mark a change that an error would leave half made."""
        self.consistent = False
        yield
        self.consistent = True

    def spent(self, kind: str, seconds: float) -> None:
        self.row[f"{kind}_seconds"] += seconds
        self.seconds += seconds

    def saved(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PLAIN} | {
            "stop_reason": self.stop_reason,
            "limits": self._limits(),
            "tally": self.tally.saved(),
            "stopper": {name: getattr(self.stopper, name) for name in ("best", "best_epoch", "stale")},
            "weights": dict(self.model.state_dict()),
            "best_weights": self.best_weights,
            "optimisation": self.optimisation.saved(),
            "random": random_state(self.net.device),
            "memory": self.memory,
            "batch_bytes": self.batch_bytes,
            "ranks": self.ranks.size,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        for name in (*_PLAIN, "best_weights"):
            setattr(self, name, saved[name])
        self.stop_reason = saved["stop_reason"] if saved["limits"] == self._limits() else None
        self.tally, self.stopper = Tally(**saved["tally"]), replace(self.stopper, **saved["stopper"])
        self.model.load_state_dict(saved["weights"])
        self.optimisation.restore(saved["optimisation"])
        set_random_state(self.net.device, saved["random"])

    def _limits(self) -> list[Any]:
        return [getattr(self.config, name) for name in LIMITS]


def random_state(device: torch.device) -> dict[str, Tensor]:
    on_device = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state()} | on_device


def set_random_state(device: torch.device, saved: Mapping[str, Tensor]) -> None:
    torch.set_rng_state(saved["cpu"])
    if device.type == "cuda" and "cuda" in saved:
        torch.cuda.set_rng_state(saved["cuda"], device)
