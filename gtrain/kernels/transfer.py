"""Copies from the host to a device, which the host does not wait for.

Every copy of a training step is made here. Outside `streams.shipments` it is queued on the current stream, in
order with the work that reads it, so sending something ahead changes the time and never the result.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from gtrain.errors import InputError
from gtrain.kernels.jit import Array

Host = TypeVar("Host")
_noted: ContextVar[list[Tensor] | None] = ContextVar("sent_tensors", default=None)


class Sendable(ABC):
    """Its `to` puts tensors on the device by `send` alone, so it may run on a side stream."""

    @abstractmethod
    def to(self, device: torch.device) -> Any: ...


def is_remote(device: torch.device) -> bool:
    """Tell whether the device has its own memory, and works while the host goes on."""
    return device.type != "cpu"


def present(name: torch.device | str) -> torch.device:
    """Return the device, unless it is a GPU that this machine lacks."""
    if (device := torch.device(name)).type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device={name}: torch finds {torch.cuda.device_count()} CUDA devices. Use device=cpu."
        )
    return device


def indexed(device: torch.device) -> torch.device:
    """Return the device as tensors name it. A bare `cuda` means another GPU on each thread."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def send(values: Array | Tensor, device: torch.device, rows: Array | None = None) -> Tensor:
    """Return `values`, or `values[rows]`, on the device. They may be changed as soon as this returns."""
    source = as_tensor(values)
    if not source.is_cpu or not is_remote(device):
        return (source if rows is None else source.index_select(0, send(rows, source.device))).to(device)
    # CUDA copies in the background only from pinned memory. torch's allocator of it notes the copy's stream,
    # and hands the buffer out again only once the copy has ended.
    shape = source.shape if rows is None else (len(rows), *source.shape[1:])
    pinned = torch.empty(shape, dtype=source.dtype, device="cpu", pin_memory=device.type == "cuda")
    if rows is None:
        pinned.copy_(source)
    else:
        torch.index_select(source, 0, as_tensor(rows), out=pinned)
    note([sent := _start_copy(pinned, device)])
    return sent


def as_tensor(values: Array | Tensor) -> Tensor:
    """Return a tensor that shares the array's memory, to be read only."""
    if isinstance(values, Tensor):
        return values
    if values.flags.writeable or not values.size:
        return torch.from_numpy(np.require(values, None, ["C", "W"]))
    # torch warns of a read-only array, and a copy of a mapped one may not fit.
    values = np.ascontiguousarray(values)
    writable = values.__array_interface__ | {"data": (values.ctypes.data, False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=writable, owner=values)))


def _start_copy(pinned: Tensor, device: torch.device) -> Tensor:
    return pinned.to(device, non_blocking=True)


def with_sent(host: Host, sent: Any) -> Host:
    """Return a copy of a frozen dataclass that knows its tensors on a device.

    `sent` is no argument of the constructor, so `replace` drops it and a changed copy has nothing stale.
    """
    copy = replace(host)  # type: ignore[type-var]
    object.__setattr__(copy, "sent", sent)
    return copy


def note(tensors: list[Tensor]) -> None:
    if (noted := _noted.get()) is not None:
        noted += tensors


@contextmanager
def noting() -> Iterator[list[Tensor]]:
    """Yield a list that gets all that this thread sends meanwhile."""
    token = _noted.set(tensors := list[Tensor]())
    try:
        yield tensors
    finally:
        _noted.reset(token)
        note(tensors)
