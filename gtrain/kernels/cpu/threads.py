"""Runs a serial kernel over row ranges on torch's own threads.

numba's pool would be a second one beside torch's. Each spins for a while after its work, so they
would take each other's cores; numba's also aborts when two Python threads enter it, and its start
can change torch's thread count.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

_Job = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_WORK_PER_PART = 1 << 18  # elements; below this a thread costs more than it saves
_PARTS_PER_THREAD = 4


@cache
def _openmp_entry() -> Any:
    try:
        entry = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    entry.argtypes, entry.restype = [_Job, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return entry


def _run_on_threads(job: Callable[[Any], None], threads: int) -> None:
    if entry := _openmp_entry():
        entry(_Job(job), None, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(job, range(threads)))


def _parts(work: int, threads: int) -> int:
    """Threads take the GIL in turn to start and after each part, so more threads need larger parts."""
    units, worth_a_turn = work // _WORK_PER_PART, max(1, threads // 2)
    if threads == 1 or units < worth_a_turn:
        return 1
    each = min(_PARTS_PER_THREAD, units // (worth_a_turn * threads))
    return each * threads if each else min(units, threads)


def over_rows(function: Callable[..., Any], rows: int, work: int, *arguments: Any) -> list[Any]:
    """Call `function(start, stop, *arguments)` on ranges that cover `rows`; return the results in order.

    The ranges depend on `work` (elements touched) and torch's thread count alone, so sums of the
    results are repeatable.
    """
    threads = torch.get_num_threads()
    parts = min(rows, _parts(work, threads))
    if parts <= 1:
        return [function(0, rows, *arguments)]
    waiting = iter(range(parts))
    results: dict[int, Any] = {}
    errors: list[BaseException] = []

    def job(_: Any) -> None:
        try:
            for part in waiting:
                results[part] = function(rows * part // parts, rows * (part + 1) // parts, *arguments)
        except BaseException as error:  # it cannot travel through the C frames above
            errors.append(error)

    _run_on_threads(job, threads)
    if errors:
        raise errors[0]
    return [results[part] for part in range(parts)]
