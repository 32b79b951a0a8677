"""Starts or resumes a search in its folder."""

import logging
import math
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from gtrain.errors import InputError
from gtrain.experiments.datasets import LastGraph, digest
from gtrain.experiments.tuning import setup as setups
from gtrain.experiments.tuning.setup import Request, Setup, check_space, default_space
from gtrain.runs import folder as run_folder
from gtrain.runs.config import merge, parse
from gtrain.runs.defaults import resolve
from gtrain.training import fingerprint, records

if TYPE_CHECKING:
    from gtrain.experiments.tuning.search import Search

log = logging.getLogger("gtrain")

STUDY = "study.db"
_MINUTES = 20.0


def tune(
    request: Request,
    *,
    out: Path | None = None,
    resume: bool = False,
    minutes: float | None = None,
    trials: int | None = None,
) -> "Search":
    if find_spec("optuna") is None:
        raise InputError("gtrain tune needs Optuna. Install it with: pip install optuna")
    from gtrain.experiments.tuning.search import Search, open_study

    if minutes is not None and not minutes > 0:
        raise InputError(f"--minutes {minutes:g} leaves no time. Give a number above 0.")
    out = run_folder.as_path(out)
    setup, saved_key = _setup(request, out, resume)
    with (load := LastGraph()).under(setup.source, parse(setup.fixed)) as graph:
        if not len(graph.splits["val"]):
            raise InputError(
                "The graph has no validation nodes to tune on. Give some, or set data.val_share."
            )
        if saved_key not in (None, data_key := digest(fingerprint.of_data(graph))):
            raise InputError(f"The data is not what the search in {out} began on. Give another --out.")
        untuned = resolve(setup.fixed, graph)
    monitor, space = untuned.train.monitor, setup.space or default_space(setup.fixed, untuned, graph)
    check_space(space, setup.fixed)
    with _held(out, setup, resume) as folder:
        if not resume:
            setups.save(folder, merge(setup.fixed, {"train.monitor": monitor}), space, data_key)
        log.info(f"Tuning {', '.join(space)} for validation {monitor}, in {folder}")
        study = open_study(folder / STUDY, lower_is_better=untuned.train.lower_is_better)
        search = Search(study, folder, setup, space, monitor, load)
        try:
            search.run(minutes or (math.inf if trials else _MINUTES), trials or math.inf)
        except KeyboardInterrupt:
            log.warning(f"Interrupted. To go on, add: --out {shlex.quote(str(folder))} --resume")
            raise
    return search


def _setup(request: Request, out: Path | None, resume: bool) -> tuple[Setup, str | None]:
    if resume:
        if out is None:
            raise InputError("--resume needs the search's folder. Give it as --out.")
        return setups.saved_setup(out, request)
    if out is not None:
        if (out / setups.SEARCH).is_file():
            raise InputError(f"{out} already holds a search. Go on with --resume, or give another --out.")
        records.check_free(out)
    return setups.new_setup(request), None


@contextmanager
def _held(out: Path | None, setup: Setup, resume: bool) -> Iterator[Path]:
    if resume and out is not None:
        with records.locked(out):
            yield out
    else:
        with run_folder.claimed(out, f"{Path(setup.source or 'graph').stem}-tune") as folder:
            yield folder
