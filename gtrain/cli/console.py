"""The terminal. Users' text is never read as markup."""

import logging
import re

from rich.console import Console

out = Console(markup=False, highlight=False, emoji=False)
notes = Console(markup=False, highlight=False, emoji=False, stderr=True)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Return `text` with control characters spelled out, so that data cannot steer the terminal."""
    return _CONTROL.sub(lambda found: repr(found.group())[1:-1], text)


def show(text: str, style: str | None = None) -> None:
    """Print a result on standard output."""
    out.print(plain(text), style=style, soft_wrap=True)


def say(text: str, style: str | None = None) -> None:
    """Print a note on standard error."""
    notes.print(plain(text), style=style, soft_wrap=True)


class _Handler(logging.Handler):
    """Prints log records on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else None)


_handler = _Handler()


def show_log() -> None:
    logger = logging.getLogger("gtrain")
    logger.addHandler(_handler)
    logger.setLevel(logging.INFO)
