"""Layers, input encoders and the network that stacks them."""

from gtrain.models.stack import build_model

__all__ = ["build_model"]
