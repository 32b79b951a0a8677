"""Copies on a CUDA stream of their own, so that they overlap the work on earlier batches."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from gtrain.memory import transfer


def has_streams(device: torch.device) -> bool:
    return device.type == "cuda"


def copied_aside(
    items: Iterator[Any], move: Callable[[Any], Any], device: torch.device
) -> Iterator[tuple[Any, torch.cuda.Event]]:
    """Move each item on a side stream, and yield it with the event that marks the end of its copies.

    This is for a thread of its own, whose current device it sets. `move` must only copy: nothing orders the
    side stream after other work.
    """
    torch.cuda.set_device(device)  # a new thread starts on GPU 0, and would open it to pin memory
    stream = torch.cuda.Stream(device)
    for item in items:
        with torch.cuda.stream(stream):
            moved = move(item)
        yield moved, stream.record_event()


def receive(item: Any, copied: torch.cuda.Event, device: torch.device) -> Any:
    """Return the item, for use on this thread's current stream. The device waits; the host does not."""
    stream = torch.cuda.current_stream(device)
    stream.wait_event(copied)
    for _, tensor in transfer.tensors_in(item):
        if tensor.device == device:  # else its memory could take a later copy while this stream reads it
            tensor.record_stream(stream)
    return item


def read_later(tensor: torch.Tensor) -> Callable[[], list[int]]:
    """Start copying a small tensor to the host. Return a function that waits for that copy alone."""
    if not tensor.is_cuda:
        return tensor.clone().tolist
    pinned = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def read() -> list[int]:
        copied.synchronize()
        return pinned.tolist()

    return read
