"""Files that are never seen half-written, and never read by a gtrain too old for them."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gtrain.errors import InputError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file when the disk is full, which a failed `write` does not."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        reason = os.strerror(error.errno)
        raise OSError(error.errno, f"{path} cannot be written: {reason}. Free some space.") from None


@contextmanager
def replacing(path: Path, keep_as: Path | None = None) -> Iterator[Path]:
    """Yield a path beside `path` to write. It is synced and takes `path`'s place only if all went well.

    The file that it replaces moves to `keep_as`, if that is given.
    """
    aside = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            yield aside
            with aside.open("rb+") as written:
                os.fsync(written.fileno())
            if keep_as is not None and path.exists():
                path.replace(keep_as)
            aside.replace(path)
        _sync_names(path.parent)
    finally:
        aside.unlink(missing_ok=True)


def _sync_names(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as aside:
        aside.write_text(text, encoding="utf-8")


def check_format(file: Path, found: object, known: int) -> None:
    """`found` is the version that `file` gives for itself, as a number or as text."""
    if not str(found).isdecimal():
        raise InputError(f"{file} is damaged: it does not say which format it has. Copy it again.")
    if int(str(found)) > known:
        raise InputError(f"{file} has format {found}, and this gtrain reads up to {known}. Upgrade gtrain.")
