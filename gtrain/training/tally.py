"""The running loss and accuracy, which stay on a device until somebody asks for them."""

import math
from typing import Any

import torch
from torch import Tensor


class Tally:
    """Sums over the nodes of a batch, a window, or an epoch so far."""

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
        self._loss, self._correct, self.unread = (
            self._loss + sum(losses),
            self._correct + int(sum(correct)),
            [],
        )

    def saved(self) -> dict[str, Any]:
        return {"loss": self.loss, "correct": self.correct, "count": self.count}
