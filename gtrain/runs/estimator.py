"""What a way of predicting offers, be it trained by gradients or not."""

from typing import Protocol

from torch import Tensor

from gtrain.arrays import Array


class Estimator(Protocol):
    """Is made for one graph, fits its training labels, and then answers for any of its target nodes."""

    def fit(self) -> None:
        """Learn from the training nodes, and make any choice on the validation nodes. Read no test label."""

    def logits(self, nodes: Array) -> Tensor:
        """Return a row for each of `nodes`."""
