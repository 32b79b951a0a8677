"""Memory: what is in use, what is free, and what a piece of work takes."""

import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gtrain.memory import buffers, limit, resident, transfer


def used(device: torch.device) -> int:
    """Return the process's private memory, or its tensors on a GPU. Mapped files do not count."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else limit.used()


def capacity(device: torch.device, sharers: int = 1) -> int:
    """Return the most that `used` can grow to, where so many processes share the host's memory."""
    return resident.capacity(device) if device.type == "cuda" else limit.capacity(sharers)


def bounded(size: int | None, device: torch.device) -> AbstractContextManager[None]:
    """Put the `memory` setting in force on the host, or on a GPU."""
    return resident.bounded(size) if transfer.is_remote(device) else limit.bounded(size)


def give_back(device: torch.device) -> None:
    """Return idle memory to the system."""
    buffers.release()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    else:
        limit.trim()


class Meter(TorchDispatchMode):
    """Measures the peak bytes of the tensors made inside it. Unlike the process's size, it is exact."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._held = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {storage.data_ptr() for storage in _storages((args, kwargs))}
        result = function(*args, **(kwargs or {}))
        for storage in _storages(result):
            if storage.data_ptr() not in given:  # not a view
                given.add(storage.data_ptr())
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes()).atexit = False
        return result

    def _add(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [
        v.untyped_storage()
        for v in tree_leaves(values)
        if isinstance(v, Tensor) and v.layout is torch.strided
    ]
