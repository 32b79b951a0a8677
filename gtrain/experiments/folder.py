"""The run folder's own files. Those that training writes are in `training.records`."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from gtrain.errors import InputError
from gtrain.experiments.config import RunConfig
from gtrain.files import write_text
from gtrain.training import records

FORMAT = 1  # of every file here that has no version of its own
CONFIG, IDENTITY, METRICS = "config.toml", "run.json", "metrics.json"
PREDICTIONS, REPORT, REASONS = "predictions.csv", "report.html", "defaults.txt"
_RUNS = Path("runs")
HISTORY, WEIGHTS = records.HISTORY, records.WEIGHTS


@contextmanager
def claimed(out: Path | None, name: str) -> Iterator[Path]:
    """Lock `out` for a new run, or without it the first free `runs/NAME-N`."""
    folder = _numbered(name) if out is None else out
    with records.claimed(folder):
        yield folder


def _numbered(name: str) -> Path:
    for number in count(1):
        folder = _RUNS / f"{name}-{number}"
        try:
            folder.parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):  # making it is the test, since another run may be looking too
                folder.mkdir()
                break
        except OSError as error:
            raise InputError(f"{folder} cannot be made ({error.strerror}). Give --out.") from None
    return folder


def candidates(out: Path | None) -> Iterator[Path]:
    """Yield the folders that a run with this `out` may have been given."""
    yield from _RUNS.glob("*") if out is None else [out]


def as_path(out: str | os.PathLike[str] | None) -> Path | None:
    return None if out is None else Path(out).expanduser()


def start(folder: Path, config: RunConfig, data: Mapping[str, Any], reasons: Sequence[str]) -> None:
    """From here on the folder is that of an unfinished run. `data` is the graph's fingerprint."""
    text = config.as_toml()
    for name in (METRICS, REPORT, PREDICTIONS):
        (folder / name).unlink(missing_ok=True)
    write_text(folder / CONFIG, text)
    write_text(folder / IDENTITY, json.dumps({"format": FORMAT, "data": data}, indent=2) + "\n")
    if reasons:
        write_text(folder / REASONS, "".join(f"{reason}\n" for reason in reasons))


def write_metrics(folder: Path, metrics: Mapping[str, Any]) -> None:
    write_text(folder / METRICS, json.dumps(metrics, indent=2) + "\n")
