"""Folders of `.npy` arrays with a versioned JSON manifest, mapped into memory and never unpickled."""

import io
import json
import math
import mmap
import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from gtrain.arrays import Array
from gtrain.errors import InputError
from gtrain.files import check_format, damaged, replacing, write_text
from gtrain.graph.ids import Ids
from gtrain.memory import limit, spill, system
from gtrain.memory.chunks import pieces, pieces_of

# Without this flag, Linux refuses a private map that is larger than memory. Python names it from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_BLOCK_BYTES = 1 << 20  # that one checksum covers
_BLOCKS_AT_OPENING = 16


def open_npy(file: Path) -> Array:
    """Map a file copy-on-write: it reads like a writable array, and the file never changes."""
    try:
        with file.open("rb") as stream:
            shape, fortran, dtype = read_header(stream)
            start = stream.tell()
            array = np.frombuffer(_contents(stream, file), dtype, math.prod(shape), start)
        return array.reshape(shape, order="F" if fortran else "C")
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    except InputError:
        raise
    except (ValueError, EOFError, SyntaxError, TokenError) as error:
        raise InputError(
            f"{file} is cut off, or is no plain array ({error}). Copy it again, or save it with numpy.save "
            "as numbers or fixed-width text."
        ) from None


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return a `.npy` file's shape, whether it is in Fortran order, and its type."""
    old = np.lib.format.read_magic(stream) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(stream)


def _contents(stream: io.BufferedReader, file: Path) -> Any:
    size = os.fstat(stream.fileno()).st_size
    limit.check_mapping(size, str(file))
    if "-d" not in system.ulimits() or limit.fits(size):
        return _map(stream.fileno())
    copy = spill.on_disk((size,), np.uint8)  # `ulimit -d` counts a private map, but not a shared one
    stream.seek(0)
    stream.readinto(copy.data)
    return copy


def _map(descriptor: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    return mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE | _NO_RESERVE)


def open_array(
    folder: Path, name: str, dtype: Any, *shape: int, below: int | None = None, least: int = 0
) -> Array:
    """Map an array, and check its type, shape and bounds, because kernels check nothing."""
    array = open_npy(file := folder / f"{name}.npy")
    if array.dtype != dtype or array.shape != shape or not array.flags.c_contiguous:
        raise damaged(file, f"it holds {array.dtype} {array.shape}, not {np.dtype(dtype)} {shape}")
    if below is not None and not all(
        least <= array[part].min() <= array[part].max() < below for part in pieces_of(array) if array.size
    ):
        raise damaged(file, f"its values are not within {least} to {below - 1}")
    return array


def open_offsets(folder: Path, name: str, rows: int) -> Array:
    offsets = open_array(folder, name, np.int64, rows + 1)
    if offsets[0] or any((offsets[1:][part] < offsets[part]).any() for part in pieces(rows)):
        raise damaged(folder / f"{name}.npy", "its offsets do not rise from 0")
    return offsets


def block_checksums(file: Path) -> str:
    """Return the CRC-32 of each MiB of a file, as eight hexadecimal digits each."""
    with file.open("rb") as stream:
        return "".join(f"{zlib.crc32(block):08x}" for block in iter(lambda: stream.read(_BLOCK_BYTES), b""))


def check_blocks(file: Path, checksums: str, whole: bool) -> None:
    """Check a file against `block_checksums`: `whole`, or a few blocks spread from the first to the last."""
    count = len(checksums) // 8
    numbers = np.linspace(0, count - 1, count if whole else min(count, _BLOCKS_AT_OPENING)).round()
    try:
        with file.open("rb") as stream:
            for number in map(int, numbers):
                stream.seek(number * _BLOCK_BYTES)
                if f"{zlib.crc32(stream.read(_BLOCK_BYTES)):08x}" != checksums[8 * number : 8 * number + 8]:
                    raise damaged(file, "it is cut off, or its checksum is wrong")
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None


def save_array(folder: Path, name: str, array: Array) -> None:
    with replacing(folder / f"{name}.npy") as aside, aside.open("wb") as stream:
        header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
        np.lib.format.write_array_header_1_0(stream, header)
        for part in pieces_of(array):  # numpy's own writing neither tells a full disk nor heeds Ctrl-C
            stream.write(np.ascontiguousarray(array[part]).reshape(-1).data)


def id_arrays(name: str, ids: Ids) -> dict[str, Array]:
    return dict(zip((f"{name}.offsets", f"{name}.text"), ids.to_arrays(), strict=True))


def save_ids(folder: Path, name: str, ids: Ids) -> None:
    for file, array in id_arrays(name, ids).items():
        save_array(folder, file, array)


def open_ids(folder: Path, name: str, count: int) -> Ids:
    offsets = open_offsets(folder, f"{name}.offsets", count)
    return Ids.from_arrays(offsets, open_array(folder, f"{name}.text", np.uint8, int(offsets[-1])))


def save_manifest(file: Path, version: int, content: Mapping[str, Any]) -> None:
    write_text(file, json.dumps({"format": version, **content}) + "\n")


@contextmanager
def open_manifest(file: Path, version: int) -> Iterator[dict[str, Any]]:
    """Yield a manifest. A missing key or a wrong type in the block is reported as a damaged file."""
    try:
        content = json.loads(file.read_bytes())
        check_format(file, content["format"], version)
        yield content
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise damaged(file, f"{type(error).__name__}: {error}") from None
