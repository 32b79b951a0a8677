"""Opens files as people save them, gzipped or not and in any encoding, with a progress bar if large."""

import codecs
import gzip
import io
import json
import logging
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from gtrain.errors import InputError
from gtrain.memory import limit
from gtrain.readers import signatures

log = logging.getLogger("gtrain")

_GZIP = b"\x1f\x8b"
_BLOCK = 1 << 20  # bytes
_AS_OBJECTS, _UNPACKED = 8, 4  # roughly, how many times its size a file takes as each
_MARKS = {  # UTF-32's mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
LARGE = 32 << 20  # bytes; anything smaller is read before a bar could be seen


def find(folder: Path, name: str) -> Path | None:
    """Return the file of this name in a folder, plain or gzipped."""
    return next((file for file in (folder / name, folder / f"{name}.gz") if file.is_file()), None)


def need(folder: Path, name: str) -> Path:
    if (file := find(folder, name)) is None:
        raise InputError(f"{folder / name} is missing. Get a whole copy of the data.")
    return file


def the_only(files: list[Path]) -> Path:
    """Return the one file of a folder that holds a whole graph."""
    first, *others = files
    if others:
        raise InputError(
            f"{first.parent} holds both {first.name} and {others[0].name}. Give the file itself."
        )
    return first


def check_read_whole(*files: Path) -> None:
    """Refuse files that are parsed into Python's objects, if those cannot be held."""
    size = sum(file.stat().st_size * (_UNPACKED if file.suffix == ".gz" else 1) for file in files)
    limit.need(_AS_OBJECTS * size, f"Reading {' and '.join(map(str, files))}")


def suffix(file: Path) -> str:
    """Return the extension in small letters, without `.gz`."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turn what a damaged file raises into an error that names it."""
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        with file.open("rb") as stream:  # it may be whole, and of another format than its name says
            signatures.check_format_is_read(file, stream.read(signatures.HEAD))
        raise InputError(f"{file} is cut off or damaged ({error}). Copy or export it again.") from None
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror or error}.") from None
    except UnicodeError as error:
        raise InputError(f"{file} cannot be read as text ({error}). Save it as UTF-8.") from None


@contextmanager
def open_bytes(file: Path, *, progress: bool = False) -> Iterator[IO[bytes]]:
    with reading(file), watched(file) if progress else file.open("rb") as stream:
        zipped = stream.read(2) == _GZIP
        stream.seek(0)
        yield cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if zipped else stream


def first_bytes(file: Path, count: int) -> bytes:
    with open_bytes(file) as stream:
        return stream.read(count)


def format_of(path: Path) -> str | None:
    """Return which graph or matrix format a file has, if it is one that gtrain reads."""
    if not path.is_file():
        return None
    head = first_bytes(path, signatures.HEAD)
    if suffix(path) == ".mtx" and signatures.SIZE_LINE.match(head):  # some collections leave the banner out
        return signatures.MATRIX_MARKET
    return signatures.format_of(head)


@contextmanager
def open_text(file: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """Open text with every kind of line end read as one newline."""
    signatures.check_format_is_read(file, head := first_bytes(file, signatures.HEAD))
    if signatures.is_binary(head):
        raise InputError(f"{file} is binary, in no format that gtrain knows. Export it as CSV or Parquet.")
    encoding = _encoding(file, encoding)
    with open_bytes(file, progress=True) as stream:
        yield io.TextIOWrapper(stream, encoding)


def read_json(file: Path, **options: Any) -> Any:
    with open_text(file) as stream:
        text = stream.read()
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file}, line {error.lineno}: this is no valid JSON ({error.msg}). Is the file cut off?"
        ) from None


def _encoding(file: Path, fallback: str | None) -> str:
    head = first_bytes(file, 256)
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    for name, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return name
    if _is_utf8(file):
        return "utf-8-sig"
    if fallback is None:
        log.warning(f"{file} is not UTF-8, and is read as Windows-1252. If that is wrong, set data.encoding.")
    return fallback or "cp1252"


def _is_utf8(file: Path) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    with open_bytes(file) as stream:
        try:
            while block := stream.read(_BLOCK):
                decoder.decode(block)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return False
    return True


@contextmanager
def watched(file: Path) -> Iterator[IO[bytes]]:
    with file.open("rb") as stream, with_bar(stream, file.stat().st_size, f"Reading {file.name}") as counted:
        yield counted


@contextmanager
def with_bar(stream: BinaryIO, size: int, text: str) -> Iterator[IO[bytes]]:
    """Where standard error is no terminal, the bar is printed once, when it ends."""
    if size < LARGE:
        yield stream
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn()
    with Progress(
        *columns, TimeRemainingColumn(), console=Console(stderr=True), redirect_stdout=False
    ) as bar:
        yield bar.wrap_file(stream, size, description=text)
