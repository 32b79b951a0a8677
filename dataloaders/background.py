"""A bounded prefetcher for any iterable, which can also copy its items to a device."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Generic, Self, TypeVar

import torch

from gtrain.errors import InputError
from gtrain.graph.batch import Batch
from gtrain.memory import streams, transfer

Item = TypeVar("Item")


class _Channel(Generic[Item]):
    """The bounded queue between the threads. It does not refer to the consumer, which can be collected."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.items: deque[Item] = deque()
        self.changed = threading.Condition()
        self.error: BaseException | None = None
        self.ended = self.closed = False

    def fill(self, items: Iterator[Item], source: Iterator[object]) -> None:
        try:
            try:
                while self._wait_for_room():
                    self._put(next(items))
            except StopIteration:
                pass
            finally:
                _close(source)
        except BaseException as error:  # the consumer raises it
            self.error = error
        with self.changed:
            self.ended = True
            self.changed.notify_all()

    def _wait_for_room(self) -> bool:
        with self.changed:
            self.changed.wait_for(lambda: self.closed or len(self.items) < self.capacity)
            return not self.closed

    def _put(self, item: Item) -> None:
        with self.changed:
            self.items.append(item)
            self.changed.notify_all()

    def take(self) -> Item:
        with self.changed:
            self.changed.wait_for(lambda: self.items or self.ended or self.closed)
            if self.closed:
                raise StopIteration
            if self.items:
                self.changed.notify_all()
                return self.items.popleft()
            error, self.error = self.error, None
        raise error or StopIteration

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.items.clear()
            self.changed.notify_all()


def _close(source: Iterator[object]) -> None:
    if close := getattr(source, "close", None):
        close()


class BackgroundGenerator(Generic[Item]):
    """Iterates over `source` on a thread of its own, at most `prefetch` items ahead.

    An error in the source is raised here, after the items that came before it. The thread ends with the
    source, on `close`, on leaving a `with` block, or once nothing refers to this object. With
    `prefetch=0` there is no thread.

    With `device`, items that are batches or CPU tensors are copied there, and others pass unchanged. On CUDA
    the copies run on a side stream, and an item is safe to use on the stream that is current as it is taken.
    """

    def __init__(
        self, source: Iterable[Item], *, prefetch: int = 2, device: torch.device | str | None = None
    ) -> None:
        if prefetch < 0:
            raise InputError(f"prefetch={prefetch}: give 0 (no thread) or more.")
        self._channel: _Channel[Any] = _Channel(prefetch)
        self._source, self._thread = iter(source), None
        self._items: Iterator[Any] = self._source
        self._aside: torch.device | None = None  # the device, if copies to it run on a side stream
        if device is not None:
            device = transfer.indexed(transfer.present(device))
            move = partial(self._moved, device=device)
            self._items = map(move, self._source)
            if prefetch and streams.has_streams(device):
                self._items, self._aside = streams.copied_aside(self._source, move, device), device
        if prefetch:
            self._thread = threading.Thread(
                target=self._channel.fill,
                args=(self._items, self._source),
                name="gtrain-prefetch",
                daemon=True,
            )
            self._thread.start()
            self._finish = weakref.finalize(self, _finish, self._channel, self._thread)

    @staticmethod
    def _moved(item: Any, device: torch.device) -> Any:
        if isinstance(item, torch.Tensor) and item.is_cpu:
            return transfer.send(item.detach(), device)
        return item.to(device) if isinstance(item, Batch) else item

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        if self._thread or self._channel.closed:
            item = self._channel.take()
            return item if self._aside is None else streams.receive(item[0], item[1], self._aside)
        try:
            return next(self._items)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop the source, and wait for the item that it is working on."""
        self._channel.close()
        if self._thread:
            self._finish.detach()
            self._thread.join()
        else:
            _close(self._source)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _finish(channel: _Channel[Item], thread: threading.Thread) -> None:
    channel.close()
    if thread is not threading.current_thread():
        thread.join(timeout=1)  # nobody asked to wait, so a stuck source must not hold up the program
