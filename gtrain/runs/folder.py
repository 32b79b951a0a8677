"""The run folder's own files. Those that training writes are in `training.records`."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from gtrain.errors import InputError
from gtrain.files import file_checksum, json_checksum, write_text
from gtrain.runs.config import RunConfig
from gtrain.training import records

FORMAT = 2  # of every file here that has no version of its own
CONFIG, IDENTITY, METRICS = "config.toml", "run.json", "metrics.json"
PREDICTIONS, REPORT, REASONS = "predictions.csv", "report.html", "defaults.txt"
DETAILS = "report.json"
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
    _write_identity(folder, {"format": FORMAT, "data": data, "checksums": {}})
    if reasons:
        write_text(folder / REASONS, "".join(f"{reason}\n" for reason in reasons))


def _write_identity(folder: Path, identity: Mapping[str, Any]) -> None:
    write_text(folder / IDENTITY, json.dumps(identity, indent=2) + "\n")


def record_checksums(folder: Path, files: Iterable[Path], **more: str) -> None:
    """Note in `run.json` the checksums of files that are complete."""
    identity = json.loads((folder / IDENTITY).read_bytes())
    identity["checksums"] |= {file.relative_to(folder).as_posix(): file_checksum(file) for file in files}
    identity["checksums"] |= more
    _write_identity(folder, identity)


def write_metrics(folder: Path, metrics: Mapping[str, Any]) -> None:
    """Of the metrics, only `final` has a checksum: answers depend on it, and users may add to the rest."""
    record_checksums(folder, [folder / HISTORY, folder / DETAILS], final=json_checksum(metrics["final"]))
    write_text(folder / METRICS, json.dumps(metrics, indent=2) + "\n")
