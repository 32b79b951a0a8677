"""Epoch after epoch from one prefetching stream, so that an epoch's first batches wait for it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
import torch

from gtrain.dataloaders.background import BackgroundGenerator
from gtrain.graph.batch import Ahead, Batch
from gtrain.kernels.transfer import Sendable

Result = TypeVar("Result")


def in_order(jobs: Iterable[Callable[[], Result]], threads: int) -> Iterator[Result]:
    """Yield the jobs' results in order, working on up to `threads` of them at once."""
    if threads == 1:
        yield from (job() for job in jobs)
        return
    running: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads, "gtrain-sampler") as pool:
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) == threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


@dataclass(frozen=True, eq=False)
class Unsent(Sendable):
    """A batch that `ahead` has yet to prepare, with random numbers that depend on `seed` alone."""

    batch: Batch
    ahead: Ahead
    seed: np.random.SeedSequence

    def to(self, device: torch.device) -> Batch:
        return self.ahead.prepare(
            self.batch, torch.Generator().manual_seed(int(self.seed.generate_state(1)[0]))
        )


class Feed:
    """Reads a stream in which each epoch is its number of batches, and then `share` of those batches."""

    def __init__(
        self, stream: Iterator[int | Batch | Unsent], prefetch: int, share: slice, device: torch.device | None
    ) -> None:
        self._stream, self._share = BackgroundGenerator(stream, prefetch=prefetch, device=device), share

    def next_epoch(self) -> tuple[int, Iterator[Batch]]:
        """Return the next epoch's length and its batches. What was left of the last epoch is dropped."""
        length = next(item for item in self._stream if isinstance(item, int))
        return length, self._batches(length)

    def _batches(self, length: int) -> Iterator[Batch]:
        for _ in range(length)[self._share]:
            batch = next(self._stream)
            assert isinstance(batch, Batch), "the last epoch was read after the next one had begun"
            yield batch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()
