"""Copies from the host to a device, which the host does not wait for."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from gtrain.arrays import Array
from gtrain.errors import InputError

Holder = TypeVar("Holder")
_ROWS_AT_ONCE = 256  # to convert: few enough to stay in cache, and for torch to use one thread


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
    return start_copy(staged(source, device, rows), device)


def staged(
    values: Array | Tensor, device: torch.device, rows: Array | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """Return a copy of `values`, or `values[rows]`, for `start_copy`.

    CUDA copies in the background only from pinned memory. torch's allocator of it notes the copy's stream,
    and hands the buffer out again only once the copy has ended.
    """
    source = as_tensor(values)
    shape = source.shape if rows is None else (len(rows), *source.shape[1:])
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # or pinning opens GPU 0
        pinned = torch.empty(
            shape, dtype=dtype or source.dtype, device="cpu", pin_memory=device.type == "cuda"
        )
    if rows is None:
        return pinned.copy_(source)
    if pinned.dtype == source.dtype:
        return torch.index_select(source, 0, as_tensor(rows), out=pinned)
    for part, into in zip(as_tensor(rows).split(_ROWS_AT_ONCE), pinned.split(_ROWS_AT_ONCE), strict=True):
        into.copy_(source.index_select(0, part))
    return pinned


def sent(holder: Holder, device: torch.device) -> Holder:
    """Return a copy with each tensor on the device. Those that are `staged` already are not copied again."""

    def move(_: str, tensor: Tensor) -> Tensor:
        return (
            start_copy(tensor, device)
            if device.type == "cuda" and tensor.is_pinned()
            else send(tensor, device)
        )

    return map_tensors(move, holder)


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


def start_copy(pinned: Tensor, device: torch.device) -> Tensor:
    return pinned.to(device, non_blocking=True)


def map_tensors(change: Callable[[str, Tensor], Tensor], holder: Holder, name: str = "") -> Holder:
    """Return a copy of nested tuples and dataclasses, with `change(field's name, tensor)` for each tensor.

    A dataclass is entered if it has `shared`: the names of fields to pass over, such as the graph.
    """
    value: Any = holder
    if isinstance(value, Tensor):
        value = change(name, value)
    elif isinstance(value, tuple):
        value = tuple(map_tensors(change, part, name) for part in value)
    elif is_dataclass(value) and (shared := getattr(value, "shared", None)) is not None:
        fields, value = vars(value), object.__new__(type(holder))
        vars(value).update({k: v if k in shared else map_tensors(change, v, k) for k, v in fields.items()})
    return value


def tensors_in(holder: Any) -> list[tuple[str, Tensor]]:
    """Return what `map_tensors` would change, in its order."""
    found = []

    def note(name: str, tensor: Tensor) -> Tensor:
        found.append((name, tensor))
        return tensor

    map_tensors(note, holder)
    return found
