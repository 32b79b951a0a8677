"""Arrays that take long to make, kept on disk and mapped. The cache never changes a result.

A file is a `.npy` of bytes: a page of JSON that lists the arrays, the arrays, and a SHA-256 digest.
"""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numba.core import event

from gtrain.arrays import Array
from gtrain.files import cache_home, replacing
from gtrain.graph.mapped import open_npy
from gtrain.memory import limit, scratch

log = logging.getLogger("gtrain")
Arrays = dict[str, Array]

VERSION = 4  # raise it whenever the same key would give other arrays
_MOST_BYTES = 8 << 30
_SHARE_OF_DISK = 0.5  # of what is free: the run needs room too
_SECONDS = "seconds"
_LIST_BYTES, _SEAL_BYTES, _ALIGNMENT = 4096, 32, 8
_savings: list[float] = []


def cached(key: Mapping[str, Any], make: Callable[[], Arrays]) -> Arrays:
    """Return what `make` gives for `key`, whose values are JSON or arrays."""
    text = json.dumps([VERSION, has_metis(), key], sort_keys=True, default=_describe)
    name = hashlib.sha256(text.encode()).hexdigest()
    try:
        path = cache_home() / "samplers" / f"{name}.npy"
    except RuntimeError:  # no home folder
        return make()
    started, saved = time.perf_counter(), seconds_saved()
    if (arrays := _read(path)) is not None:
        _savings.append(float(arrays.pop(_SECONDS)) - (time.perf_counter() - started))
        return arrays
    compiling: list[float] = []  # which a later run would not repeat
    with event.install_timer("numba:compiler_lock", compiling.append):
        arrays = make()
    uncached = time.perf_counter() - started - sum(compiling) + seconds_saved() - saved  # with inner hits
    if not _write(path, arrays | {_SECONDS: np.array(uncached)}) or (mapped := _read(path)) is None:
        return arrays
    return {name: mapped[name] for name in arrays}


def has_metis() -> bool:
    """Tell whether pymetis is installed. Partitions differ without it, so this is part of each key."""
    try:
        import pymetis  # noqa: F401
    except ImportError:
        return False
    return True


def seconds_saved() -> float:
    """Return how much longer this process would have taken so far, had it found nothing in the cache."""
    return sum(_savings)


def padded(array: Array) -> list[Array]:
    """Return the array's bytes, and the zeros after which the next array is aligned."""
    return [np.ravel(array).view(np.uint8), np.zeros(-array.nbytes % _ALIGNMENT, np.uint8)]


def views(content: Array, layout: Iterable[tuple[Any, Iterable[int]]]) -> list[Array]:
    """Return the arrays, each given by its type and shape, whose `padded` bytes lie end to end."""
    arrays, start = [], 0
    for dtype, shape in layout:
        arrays.append(np.ndarray(tuple(shape), dtype, content, start))
        start += -(-arrays[-1].nbytes // _ALIGNMENT) * _ALIGNMENT
    return arrays


def _describe(array: Array) -> str:
    return _seal(f"{array.dtype.str} {array.shape}", padded(array)).hex()


def _seal(name: str, pieces: Iterable[Array]) -> bytes:
    digest = hashlib.sha256(name.encode())
    for piece in pieces:
        digest.update(piece.data)
    return digest.digest()


def _read(path: Path) -> Arrays | None:
    """Return the arrays, or None if the file is absent or its digest of name and content is wrong."""
    if not os.access(path, os.R_OK):
        return None
    try:
        content = open_npy(path)
        whole = content[-_SEAL_BYTES:].tobytes() == _seal(path.name, [content[:-_SEAL_BYTES]])
    except Exception:  # a damaged header can surface as nearly any error of numpy
        whole = False
    if not whole:
        log.warning(f"The cache file {path} is damaged, and is made anew.")
        return None
    with suppress(OSError):
        path.touch()
    layout = json.loads(content[:_LIST_BYTES].tobytes())
    return dict(zip(layout, views(content[_LIST_BYTES:], layout.values()), strict=True))


def _write(path: Path, arrays: Arrays) -> bool:
    layout = json.dumps({name: (array.dtype.str, array.shape) for name, array in arrays.items()})
    pieces = [np.frombuffer(layout.encode().ljust(_LIST_BYTES), np.uint8)]
    pieces += [piece for array in arrays.values() for piece in padded(array)]
    size = sum(map(len, pieces)) + _SEAL_BYTES
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _check_room(path.parent, size)
        with replacing(path) as aside, aside.open("wb") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (size,)}
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines([*(piece.data for piece in pieces), _seal(path.name, pieces)])
    except OSError as error:
        log.info(f"The sampler's preparation is not cached ({error}). GTRAIN_CACHE can name another folder.")
        return False
    with suppress(OSError):  # another process may be dropping the same files
        _drop_oldest(path)
    return True


def _check_room(folder: Path, size: int) -> None:
    if size > _SHARE_OF_DISK * (free := shutil.disk_usage(folder).free):
        raise OSError(f"it takes {scratch.mib(size)}, and {folder} has {scratch.mib(free)} free")
    if not limit.fits(size) and scratch.is_held_in_memory(folder):
        raise OSError(f"it takes {scratch.mib(size)}, and {folder} is held in memory")


def _drop_oldest(newest: Path) -> None:
    room = _MOST_BYTES - newest.stat().st_size
    others = [(path.stat(), path) for path in newest.parent.glob("[0-9a-f]" * 64 + ".npy") if path != newest]
    for status, path in sorted(others, key=lambda other: -other[0].st_mtime):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
