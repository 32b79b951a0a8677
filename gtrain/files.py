"""Atomic writes, checksums and format versions of gtrain's files, and the cache's folder."""

import errno
import json
import os
import secrets
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gtrain.errors import InputError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_BYTES_AT_ONCE = 1 << 20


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

    The file that it replaces moves to `keep_as`, if that is given. Each writer has its own path, so of
    several at once, the last one's file stays, whole.
    """
    aside = path.with_name(f".{path.name[:50]}.{secrets.token_hex(8)}.partial")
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


def remove_partial_files(folder: Path) -> None:
    """Remove what killed writers left in a folder that the caller has locked."""
    for file in folder.glob(f".*.{'[0-9a-f]' * 16}.partial"):
        with suppress(OSError):
            file.unlink()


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


def file_checksum(file: Path) -> str:
    """Return a file's CRC-32. That of JSON leaves out the line ends, which a copy may change."""
    if file.suffix in (".json", ".jsonl"):
        return f"{zlib.crc32(b''.join(file.read_bytes().splitlines())):08x}"
    crc = 0
    with file.open("rb") as stream:
        while part := stream.read(_BYTES_AT_ONCE):
            crc = zlib.crc32(part, crc)
    return f"{crc:08x}"


def json_checksum(value: object) -> str:
    """Return the CRC-32 of plain data, which is the same once it was saved as JSON and read back."""
    return f"{zlib.crc32(json.dumps(json.loads(json.dumps(value)), sort_keys=True).encode()):08x}"


def damaged(file: Path, cause: str = "its checksum is wrong") -> InputError:
    return InputError(f"{file} is damaged ({cause}). Copy it again, or make it anew.")


def check_format(file: Path, found: object, known: int) -> None:
    """`found` is the version that `file` gives for itself, as a number or as text."""
    if not str(found).isdecimal():
        raise InputError(f"{file} is damaged: it does not say which format it has. Copy it again.")
    if int(str(found)) > known:
        raise InputError(f"{file} has format {found}, and this gtrain reads up to {known}. Upgrade gtrain.")


def cache_home() -> Path:
    if given := os.environ.get("GTRAIN_CACHE"):
        return Path(given).expanduser()
    if base := os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"):
        return Path(base, "gtrain")
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "gtrain"
