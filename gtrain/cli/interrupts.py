"""Ctrl-C ends a command with status 130 and no traceback, whenever it comes."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

INTERRUPTED = 130


@contextmanager
def quietly() -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    takes_over = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    try:
        if takes_over:
            signal.signal(signal.SIGINT, _interrupt)
        yield
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
    finally:
        if takes_over:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Leave at once while gtrain's modules load, which is before anything is written.

    A library that is interrupted in its import may raise another error, carry on, or abort.
    """
    while frame is not None:
        name = frame.f_globals.get("__name__") or ""
        if frame.f_code.co_name == "<module>" and name.startswith("gtrain."):
            os._exit(INTERRUPTED)
        frame = frame.f_back
    raise KeyboardInterrupt
