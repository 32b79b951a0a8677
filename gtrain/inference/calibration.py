"""Temperature scaling (Guo et al. 2017), and how far confidence lies from accuracy."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gtrain.graph.pieces import pieces_of
from gtrain.kernels.jit import Array

_WIDEST_FACTOR = 20.0
_BINS = 10


def fit_temperature(logits: Tensor, labels: Array) -> float:
    """Return what to divide `logits` by for the least loss.

    The labels are softened by one node's worth, as in Platt scaling: a few nodes that are all answered
    rightly would otherwise ask for certainty.
    """
    from scipy.optimize import minimize_scalar

    truth, doubt = torch.from_numpy(labels), 2 / (len(labels) + 2)

    def summed(scaled: Tensor, truth: Tensor) -> float:
        if truth.ndim == 2:
            soft = truth * (1 - doubt) + doubt / 2
            return float(functional.binary_cross_entropy_with_logits(scaled, soft, reduction="sum"))
        return float(functional.cross_entropy(scaled, truth, label_smoothing=doubt, reduction="sum"))

    def loss(log_temperature: float) -> float:
        temperature = math.exp(log_temperature)
        return sum(summed(logits[span] / temperature, truth[span]) for span in pieces_of(logits))

    reach = math.log(_WIDEST_FACTOR)
    return math.exp(
        minimize_scalar(loss, bounds=(-reach, reach), method="bounded", options={"xatol": 5e-3}).x
    )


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
