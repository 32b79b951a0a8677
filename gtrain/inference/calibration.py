"""Temperature scaling (Guo et al. 2017), and how far confidence lies from accuracy."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gtrain.arrays import Array
from gtrain.memory import tables
from gtrain.memory.transfer import send

_WIDEST_FACTOR, _HALVINGS = 20.0, 11
_BINS = 10


def fit_temperature(logits: Tensor, labels: Array) -> float:
    """Return what to divide `logits` by for the least loss.

    The labels are softened by one node's worth, as in Platt scaling: a few nodes that are all answered
    rightly would otherwise ask for certainty.
    """
    device, doubt, multi_label = logits.device, 2 / (len(labels) + 2), labels.ndim == 2

    def expected(shares: Callable[[slice], Tensor]) -> Tensor:
        """Return the sum of the logits, each weighted by its share."""
        sums = [(shares(span) * logits[span]).sum(dim=1) for span in tables.spans(logits)]
        return torch.cat(sums).sum(dtype=torch.float64)

    def softened(span: slice) -> Tensor:
        truth = send(labels[span], device)
        if multi_label:
            return truth * (1 - doubt) + doubt / 2
        marks = torch.zeros_like(logits[span]).scatter_(1, truth[:, None], 1 - doubt)
        return marks + doubt / logits.shape[1]

    def predicted(span: slice) -> Tensor:
        scaled = logits[span] / log_temperature.exp()
        return scaled.sigmoid() if multi_label else scaled.softmax(dim=1)

    # The loss is convex in 1 / temperature, and its slope is the difference of these two sums. Bisecting
    # on the slope's sign reads no value, so the host waits for a device only at the end.
    of_labels, log_temperature = expected(softened), logits.new_zeros(())
    for halving in range(1, _HALVINGS + 1):
        log_temperature += (expected(predicted) - of_labels).sign() * (math.log(_WIDEST_FACTOR) / 2**halving)
    return math.exp(float(log_temperature))


def reliability(sure: Array, right: Array) -> list[dict[str, float]]:
    """Return the mean confidence and the right answers in each tenth of confidence that has nodes."""
    sure = sure.astype(np.float64)
    bins = np.minimum(sure * _BINS, _BINS - 1).astype(np.int8)
    return [
        {
            "least": number / _BINS,
            "most": (number + 1) / _BINS,
            "nodes": int((within := bins == number).sum()),
            "confidence": float(sure[within].mean()),
            "right": int(right[within].sum()),
        }
        for number in np.unique(bins).tolist()
    ]
