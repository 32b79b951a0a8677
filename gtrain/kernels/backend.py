"""Which implementation runs, and in which precision."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

import torch

from gtrain.errors import InputError

Backend = Literal["auto", "torch", "torch_sparse"]
_chosen: ContextVar[Backend] = ContextVar("backend", default="auto")


@contextmanager
def using(backend: Backend) -> Iterator[None]:
    if backend == "torch_sparse" and importlib.util.find_spec("torch_sparse") is None:
        raise InputError(
            "backend=torch_sparse needs torch-sparse and torch-scatter. Install them, or use backend=auto."
        )
    token = _chosen.set(backend)
    try:
        yield
    finally:
        _chosen.reset(token)


def chosen() -> Backend:
    return _chosen.get()


def compute_dtype(device: torch.device) -> torch.dtype:
    """Return the type of activations: autocast's where it is on, else fp32."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return torch.float32


def compiled(device: torch.device) -> bool:
    """Tell whether the compiled kernels run here, rather than their twins."""
    return device.type == "cpu" and chosen() == "auto" and compute_dtype(device) != torch.float16
