"""What a search is about: its data, its fixed settings and its space. They are saved, and never change."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from gtrain.errors import InputError
from gtrain.experiments.checks import check_settings, check_source
from gtrain.experiments.tuning.space import Space, check_space, read_space
from gtrain.files import check_format, write_text
from gtrain.runs.config import merge, read_toml
from gtrain.runs.locating import locate, located_files
from gtrain.runs.recipes import read_config
from gtrain.settings import flat

FORMAT = 1
SEARCH, SPACE, BEST, TRIALS = "search.toml", "space.toml", "best.toml", "trials.csv"


@dataclass(frozen=True)
class Request:
    """What the user typed."""

    data: str | None
    settings: Mapping[str, Any]
    config: str | None = None
    space: Path | None = None


@dataclass(frozen=True)
class Setup:
    fixed: dict[str, Any]  # with `dataset`, unless the data is given as tables
    space: Space | None  # None for the default, which needs the graph

    @property
    def source(self) -> str | None:
        return self.fixed.get("dataset")


def new_setup(request: Request) -> Setup:
    fixed = _given(request)
    if not (config := check_settings(fixed)).dataset and not config.data.edges:
        raise InputError("There is no data to tune on. Give it, as in: gtrain tune cora/")
    if "test" in config.train.watch:
        raise InputError("train.watch has the test split, which tuning must not see. Remove it.")
    if request.space is None:
        return Setup(fixed, None)
    space = read_space(read_toml(request.space))
    if both := space.keys() & flat(merge(request.settings)):
        raise InputError(
            f"{min(both)} is fixed on the command line, and searched in {request.space}. Remove one."
        )
    check_space(space, fixed)
    return Setup(fixed, space)


def _given(request: Request) -> dict[str, Any]:
    given, here = merge(read_config(request.config) if request.config else {}, request.settings), Path()
    if name := request.data or given.get("dataset"):
        given["dataset"] = check_source(locate(str(name), here), here)
    return merge(given, located_files(given, given.get("dataset")))


def save(folder: Path, fixed: Mapping[str, Any], space: Space, data_key: str) -> None:
    write_text(folder / SPACE, "".join(f"{key} = {_inline(values)}\n" for key, values in space.items()))
    write_text(
        folder / SEARCH, tomli_w.dumps({"format": FORMAT, "data": data_key, "fixed": fixed, "space": space})
    )


def _inline(values: list[Any] | dict[str, Any]) -> str:
    """A line a key, for people to edit. For such values, JSON is TOML."""
    if isinstance(values, list):
        return json.dumps(values)
    return "{ " + ", ".join(f"{name} = {json.dumps(value)}" for name, value in values.items()) + " }"


def saved_setup(folder: Path, request: Request) -> tuple[Setup, str]:
    """Return the search in `folder` and its data's key. Whatever is asked again must be as it was."""
    if not (folder / SEARCH).is_file():
        raise InputError(
            f"{folder} holds no search to resume. Give its folder as --out, or leave out --resume."
        )
    saved = read_toml(folder / SEARCH)
    check_format(folder / SEARCH, saved.get("format"), FORMAT)
    if not saved.keys() >= {"data", "fixed", "space"}:
        raise InputError(f"{folder / SEARCH} is damaged. Start anew with another --out.")
    before, given = flat(saved["fixed"]), _given(request)
    moved = {key: given.pop(key) for key in ("dataset",) if key in given}  # the graph itself is compared
    for key, value in flat(given).items():
        if before.get(key) != value:
            was = f"{key}={before[key]}" if key in before else f"{key} not fixed"
            raise InputError(f"The search in {folder} has {was}. For {key}={value}, give another --out.")
    if request.space and read_space(read_toml(request.space)) != saved["space"]:
        raise InputError(
            f"The search in {folder} has another space than {request.space}. Give another --out."
        )
    return Setup(saved["fixed"] | moved, saved["space"]), saved["data"]
