"""Where the files that settings name lie. A run saves them in full, so that it finds them from any folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gtrain.readers.config import FILE_KEYS
from gtrain.readers.tables.formats import split_sheet

_PATH = (str, os.PathLike)


def exists(path: Path) -> bool:
    """Whether a path stands for any file: it may be a pattern, or end in `#NAME`."""
    return split_sheet(path)[0].exists()


def locate(name: str | os.PathLike[str], *folders: Path) -> str:
    """Return the path that `name` has in the first of `folders` to hold it, or else `name` as it is."""
    paths = (folder / Path(name).expanduser() for folder in folders)
    return next((str(path.resolve()) for path in paths if exists(path)), os.fspath(name))


def located_files(settings: Mapping[str, Any], source: Any = None, base: Path = Path()) -> dict[str, str]:
    """Return the `data.*` keys that name files, looked for in the folder `source` and then in `base`."""
    data = settings.get("data")
    folders = [Path(source).expanduser(), base] if isinstance(source, _PATH) else [base]
    files = {key: data.get(key) for key in FILE_KEYS} if isinstance(data, Mapping) else {}
    return {f"data.{key}": locate(file, *folders) for key, file in files.items() if isinstance(file, _PATH)}
