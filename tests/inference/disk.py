"""Forcing tables to disk, and watching private memory."""

import threading
import weakref
from contextlib import contextmanager

import pytest

from gtrain.memory import limit, spill, tables


@contextmanager
def all_on_disk():
    """Yield the bytes that were on disk after each new array."""
    held, sizes, real = [], [], spill.on_disk

    def on_disk(shape, dtype):
        array = real(shape, dtype)
        held.append((weakref.ref(array if array.base is None else array.base), array.nbytes))
        sizes.append(sum(size for alive, size in held if alive() is not None))
        return array

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "has_room", lambda *_: False)
        patch.setattr(spill, "on_disk", on_disk)
        yield sizes
    assert sizes


@contextmanager
def watching_memory():
    seen, done = [limit.used()], threading.Event()

    def watch():
        while not done.wait(0.002):
            seen.append(limit.used())

    (thread := threading.Thread(target=watch)).start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()
