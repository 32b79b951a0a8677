"""CUDA graphs: a function's kernels are recorded once, and launched again as one.

A launch costs more than most of a step's kernels do. The function must read only tensors that stay where they
are, keep their shapes fixed, and never wait for the device.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from gtrain.kernels import backend
from gtrain.memory import resident
from gtrain.memory.transfer import map_tensors

Result = TypeVar("Result")


def is_possible(device: torch.device) -> bool:
    return device.type == "cuda" and backend.chosen() != "torch_sparse"


def capture(
    work: Callable[[], Result], device: torch.device, what: str
) -> tuple[Result, Callable[[], Result]]:
    """Do `work` once, and return its result and a function that does it again.

    That function writes each result into the same tensors. If capture fails, it is `work` itself.
    """
    first = warm_up(work, device)
    try:
        return first, record(work, device)
    except Exception as error:  # the work itself has just succeeded
        reason = " ".join(str(error).split())[:200]
        logging.getLogger("gtrain").warning(
            f"{what} could not be captured as a CUDA graph, and runs eagerly, which is slower. {reason}"
        )
        return first, work


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream that all graphs are captured on. The default one cannot be.

    torch hands out the streams of one priority in a ring, so at the usual one this could be a prefetcher's.
    """
    return torch.cuda.Stream(device, priority=-1)


def warm_up(work: Callable[[], Result], device: torch.device) -> Result:
    """Run where `record` will: compiling, and what libraries set up on first use, cannot be recorded."""
    side, main = _stream(device), torch.cuda.current_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            return work()
    finally:
        main.wait_stream(side)


def record(work: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    try:
        with _capturing(graph, pool, device):
            idle = _idle_bytes(device)
            result = work()
    except BaseException:
        _leave_capture_mode(pool, device)
        raise
    resident.set_aside(_idle_bytes(device) - idle, graph)  # only a replay can use the pool's free blocks

    def replay() -> Result:
        graph.replay()
        return result

    return replay


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> Iterator[None]:
    """The outer stream is restored even if capture cannot end. The prefetch thread may go on copying."""
    with (
        torch.cuda.device(device),
        torch.cuda.stream(_stream(device)),
        torch.cuda.graph(graph, pool, _stream(device), capture_error_mode="thread_local"),
    ):
        yield


def _idle_bytes(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _leave_capture_mode(pool: Any, device: torch.device) -> None:
    """A capture that CUDA broke off leaves torch's allocator and generator as if it went on."""
    end = getattr(torch._C, "_cuda_endAllocateToPool", None)
    end = end or getattr(torch._C, "_cuda_endAllocateCurrentStreamToPool")  # noqa: B009 (torch 2.7)
    with suppress(RuntimeError):  # where torch has ended it
        end(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
    with _capturing(torch.cuda.CUDAGraph(), None, device):  # the end of a sound one resets the generator
        torch.zeros(1, device=device)


def copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copy the second of each pair into the first, with one launch for each type."""
    by_type = defaultdict(list)
    for pair in pairs:
        by_type[pair[0].dtype].append(pair)
    for its in by_type.values():
        torch._foreach_copy_([into for into, _ in its], [source for _, source in its])


def kept(result: Result) -> Result:
    """Return a copy of a replay's result, which the next replay would overwrite."""
    pairs = []

    def blank(_: str, tensor: Tensor) -> Tensor:
        if tensor.is_sparse:
            return tensor.clone()
        pairs.append((torch.empty_like(tensor), tensor))
        return pairs[-1][0]

    copy = map_tensors(blank, result)
    copy_all(pairs)
    return copy
