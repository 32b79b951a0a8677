"""Copies on a CUDA stream of their own, so that they overlap the work on earlier batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gtrain.kernels import transfer


@dataclass(frozen=True, eq=False)
class Shipment:
    """An item whose tensors may still be on their way."""

    item: Any
    tensors: list[Tensor]
    copied: torch.cuda.Event
    device: torch.device

    def receive(self) -> Any:
        """Return the item, for use on this thread's current stream. The device waits; the host does not."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self.copied)
        for tensor in self.tensors:  # else its memory could take a later copy while this stream reads it
            tensor.record_stream(stream)
        return self.item


def has_streams(device: torch.device) -> bool:
    return device.type == "cuda"


def shipments(items: Iterator[Any], move: Callable[[Any], Any], device: torch.device) -> Iterator[Shipment]:
    """Move each item on a side stream. For a thread of its own, whose current device it sets.

    `move` must use the device through `transfer.send` alone: nothing orders the side stream after other work.
    """
    torch.cuda.set_device(device)  # a new thread starts on GPU 0, and would open it to pin memory
    stream = torch.cuda.Stream(device)
    for item in items:
        with torch.cuda.stream(stream), transfer.noting() as tensors:
            moved = move(item)
        yield Shipment(moved, tensors, stream.record_event(), device)
