"""What a user asks of a saved run: which nodes, and with which settings."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gtrain.arrays import Array
from gtrain.errors import InputError
from gtrain.graph.graph import Graph
from gtrain.graph.ids import Ids
from gtrain.readers.tables.numbering import read_ids
from gtrain.runs import folder as run_folder
from gtrain.runs.config import RunConfig, merge, parse, read_toml

AskedIds = Iterable[Any] | str | int | os.PathLike[str]

# The schema has the data.* keys. The sampler and the device of training need not exist here.
_KEPT = ("dataset", "model", "inference")
_CHANGEABLE = ("device", "backend", "memory", "data", "inference", "final")


def reading_config(folder: Path, settings: Mapping[str, Any]) -> RunConfig:
    """Return those of the run's settings that answering needs, with the user's on top."""
    given = merge(settings)
    parse(given)
    for key, value in given.items():
        own_layer = key == "model" and list(value) == ["name"]  # one that has no import path
        if key not in _CHANGEABLE and not own_layer:
            raise InputError(
                f"{key} was settled by training. Here you can set device, backend, memory, data.*, "
                "inference.* and final.*."
            )
    saved = {key: value for key, value in read_toml(folder / run_folder.CONFIG).items() if key in _KEPT}
    return parse(merge(saved, given))


def asked_nodes(graph: Graph, ids: AskedIds | None) -> Array:
    """Return the numbers of the target nodes with these ids, in their order; without ids, of all."""
    if ids is None:
        return np.arange(graph.target.count, dtype=np.int32)
    if isinstance(ids, os.PathLike):
        return read_ids(Path(ids).expanduser(), graph)
    known, asked = Ids.of(graph.target.ids, graph.target.count), _as_texts(ids)
    nodes = known.match(asked)
    if len(missing := np.flatnonzero(nodes < 0)):
        kind = f" of the type {graph.target.name!r}" if len(graph.node_types) > 1 else ""
        more = f", nor with {len(missing) - 1:,} more of the listed ids" if len(missing) > 1 else ""
        raise InputError(
            f"There is no node{kind} with the id {asked[missing[0]][:100]!r}{more}. "
            f"This data's ids look like {known[0][:100]!r}; a new node needs the data that holds it."
        )
    return nodes


def _as_texts(ids: Any) -> list[str]:
    for unpack in ("tolist", "to_pylist", "to_list"):  # numpy, torch and pandas; Arrow; polars
        if hasattr(ids, unpack):
            ids = getattr(ids, unpack)()
            break
    values = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    values = [int(v) if isinstance(v, float) and v.is_integer() and abs(v) < 2**53 else v for v in values]
    for value in values:
        if isinstance(value, bool) or not isinstance(value, str | int | np.integer):
            raise InputError(f"ids holds {value!r}. List the nodes' ids, as text or whole numbers.")
    return [str(value) for value in values]
