"""Reads a finished run's folder, with an error that names what is missing or damaged."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gtrain.errors import InputError
from gtrain.experiments import folder as run_folder
from gtrain.files import check_format

DETAILS, SPLIT = "report.json", "split.safetensors"


def find_run(name: str | os.PathLike[str], *, finished: bool = True) -> Path:
    folder = Path(name).expanduser()
    if not (folder / run_folder.CONFIG).is_file():
        what = f"has no {run_folder.CONFIG}" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {what}. Give the run folder that gtrain train wrote.")
    read_identity(folder)
    if not (folder / run_folder.METRICS).is_file() and (
        finished or not (folder / run_folder.WEIGHTS).is_file()
    ):
        raise InputError(
            f"The run in {folder} has not finished: it has no {'scores' if finished else 'weights'} yet. "
            f"Go on with: gtrain train --out {folder} --resume"
        )
    return folder


@contextmanager
def reading(file: Path, other: type[Exception] = OSError) -> Iterator[None]:
    if not file.is_file():
        raise InputError(f"{file} is missing. Copy the whole run folder.")
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, other) as error:
        raise InputError(f"{file} cannot be read ({error}). Copy the run folder again.") from None


def read_json(file: Path) -> Any:
    with reading(file):
        return json.loads(file.read_text(encoding="utf-8"))


def read_versioned(file: Path, known: int) -> dict[str, Any]:
    """Return a JSON object without its `format`, which must be at most `known`."""
    with reading(file):
        content = dict(read_json(file))
    check_format(file, content.pop("format", None), known)
    return content


def read_identity(folder: Path) -> dict[str, Any]:
    file = folder / run_folder.IDENTITY  # a run can be killed before it writes this
    return read_versioned(file, run_folder.FORMAT) if file.exists() else {}


def read_history(folder: Path) -> list[dict[str, Any]]:
    with reading(file := folder / run_folder.HISTORY):
        lines = file.read_text(encoding="utf-8").split("\n")
        return [json.loads(line) for line in lines[:-1]]  # a line that was cut off has no end
