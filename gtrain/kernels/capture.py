"""CUDA graphs: a function's kernels are recorded once, and launched again as one.

A launch costs more than most of a step's kernels do. The function must read only tensors that stay where they
are, keep their shapes fixed, and never wait for the device.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TypeVar

import torch

from gtrain.kernels import backend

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
    """The default stream cannot be captured. One serves all graphs, since cuBLAS keeps memory for each."""
    return torch.cuda.Stream(device)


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
    generator = torch.cuda.default_generators[device.index]
    before = generator.clone_state()
    try:
        # The outer stream is restored even if capture cannot end. The prefetch thread may go on copying.
        with (
            torch.cuda.device(device),
            torch.cuda.stream(_stream(device)),
            torch.cuda.graph(graph, pool, _stream(device), capture_error_mode="thread_local"),
        ):
            result = work()
    except BaseException:
        # After a broken capture, torch leaves its generator and its allocator in capture mode.
        generator.graphsafe_set_state(before)
        with suppress(Exception):
            torch._C._cuda_endAllocateToPool(device.index, pool)
        raise

    def replay() -> Result:
        graph.replay()
        return result

    return replay
