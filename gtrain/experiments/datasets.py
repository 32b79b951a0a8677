"""Data that many runs share: where it lies, whether it has changed, and its one loaded graph."""

import hashlib
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gtrain.graph.graph import Graph
from gtrain.memory import usage
from gtrain.readers.load import load_graph
from gtrain.readers.tables import parts
from gtrain.readers.tables.formats import split_sheet
from gtrain.runs.config import RunConfig
from gtrain.runs.folder import CONFIG
from gtrain.training.hardware import find_device

_MOST_HASHED_BYTES = 1 << 30  # a larger file is known by its size and date


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def content_key(name: str, ignored: Collection[Path] = ()) -> str:
    """Return a digest of a file's or folder's content, or `name` itself if it is no path."""
    path = Path(name)
    if path.is_absolute() and not path.exists() and (files := parts.files_of(path)):
        return digest([(file.name, _file_key(file)) for file in files])
    path, sheet = (path, None) if path.is_dir() else split_sheet(path)
    if not path.is_absolute() or not path.exists():
        return name
    if path.suffix == ".toml":  # it describes the files around it
        return digest([path.name, content_key(str(path.parent), ignored)])
    if path.is_file():
        return digest([_file_key(path), sheet])
    return digest({file.relative_to(path).as_posix(): _file_key(file) for file in _files(path, ignored)})


def _files(folder: Path, ignored: Collection[Path]) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith(".") or path.resolve() in ignored:
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not _is_output(path) and path.resolve() not in (folder, *folder.parents):
            yield from _files(path, ignored)


def _is_output(folder: Path) -> bool:
    return folder.name in ("runs", "__pycache__") or (folder / CONFIG).is_file()


def _file_key(file: Path) -> str:
    if (status := file.stat()).st_size > _MOST_HASHED_BYTES:
        return f"{status.st_size} {int(status.st_mtime)}"
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


class LastGraph:
    """`load_graph` with a cache of one graph."""

    def __init__(self) -> None:
        self._kept: dict[str, Graph] = {}

    def __call__(self, source: Any, **options: Any) -> Graph:
        if (key := digest([source, options])) not in self._kept:
            self._kept.clear()  # before loading, so that two graphs are never held at once
            self._kept[key] = load_graph(source, **options)
        return self._kept[key]

    @contextmanager
    def under(self, source: str | None, config: RunConfig) -> Iterator[Graph]:
        """Yield the graph that a run with these settings loads, with their `memory` in force."""
        with usage.bounded(config.memory, find_device(config.device)):
            yield self(source, **config.data.model_dump(exclude_defaults=True))
