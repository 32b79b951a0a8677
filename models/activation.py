"""What stands between two layers: norm, ReLU and dropout."""

import torch
from torch import Tensor, nn

from gtrain.kernels.operands import EPSILON
from gtrain.kernels.ops import activate, masked_moments, moments

_MOMENTUM = 0.1


class Activation(nn.Module):
    """Norm, ReLU and dropout, as one operation."""

    scale: Tensor
    shift: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, width: int, norm: str, dropout: float) -> None:
        super().__init__()
        self.norm, self.dropout = norm, dropout
        if norm == "none":
            self.register_buffer("scale", torch.ones(width), persistent=False)
            self.register_buffer("shift", torch.zeros(width), persistent=False)
        else:
            self.scale, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        if norm == "batch":
            self.register_buffer("mean", torch.zeros(width))
            self.register_buffer("variance", torch.ones(width))

    def forward(self, x: Tensor, nodes: Tensor | None = None) -> Tensor:
        """`nodes` has each row's node where some may be padding, which is -1."""
        scale, shift = self.scale, self.shift
        if self.norm == "batch":
            variance, mean = self._statistics(x, nodes)
            scale = scale * torch.rsqrt(variance + EPSILON)
            shift = shift - mean * scale
        dropout = self.dropout if self.training else 0.0
        return activate(x, scale, shift, standardise=self.norm == "layer", dropout=dropout)

    def _statistics(self, x: Tensor, nodes: Tensor | None) -> tuple[Tensor, Tensor]:
        if not self.training or len(x) < 2:  # one row has no variance
            return self.variance, self.mean
        if nodes is None:
            variance, mean = moments(x)
            unbiased = variance.detach() * len(x) / (len(x) - 1)
        else:
            (variance, mean), count = masked_moments(x, nodes >= 0), (nodes >= 0).sum()
            unbiased = torch.where(count > 1, variance.detach() * count / (count - 1), self.variance)
            variance, mean = (
                torch.where(count > 1, variance, self.variance),
                torch.where(count > 1, mean, self.mean),
            )
        self.mean.lerp_(mean.detach(), _MOMENTUM)
        self.variance.lerp_(unbiased, _MOMENTUM)
        return variance, mean
