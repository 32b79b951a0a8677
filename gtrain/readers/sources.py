"""Recognises what the user gave, and hands it to its reader."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from gtrain.errors import InputError
from gtrain.graph.build import RawGraph
from gtrain.graph.graph import Graph
from gtrain.graph.store import is_store, open_store
from gtrain.readers import arrays, digits, named, networkx, pyg
from gtrain.readers.columns.column import some
from gtrain.readers.config import GENERAL_KEYS, DataConfig
from gtrain.readers.files import suffix
from gtrain.readers.layouts import hgb, linqs, npy, npz, ogb, planetoid, reddit, saint
from gtrain.readers.tables import discovery, layout
from gtrain.readers.tables.read import read_layout
from gtrain.readers.tables.sources import is_frame

# In the order in which they are tried, each with the keys that it takes beside the general ones.
_LAYOUTS: list[tuple[Any, tuple[str, ...]]] = [
    (npy, ()),
    (planetoid, ()),
    (hgb, ()),
    (saint, ()),
    (ogb, ("split",)),
    (reddit, ()),
    (linqs, ("unknown_ids", "unlabelled", "encoding")),
]


class Found(NamedTuple):
    graph: RawGraph | Graph
    config: DataConfig  # with what a graph.toml adds
    source: str = ""  # for errors that do not name their file


def read_source(data: Any, config: DataConfig) -> Found:
    if isinstance(data, Graph):
        return Found(data, config)
    if data is None:
        return _tables(discovery.from_path(None, config), config)
    if isinstance(data, str | os.PathLike):
        return _read_path(data, config)
    if isinstance(data, Mapping) and ("edges" in data or is_frame(data.get("nodes"))):
        if isinstance(data.get("edges"), list):
            return _tables(*layout.described(data, config, None))
        return _tables(discovery.from_frames(data, config), config)
    if isinstance(data, Mapping):
        return _checked(arrays.read(data, config.split_index), config, "")
    if pyg.matches(data):
        return _checked(pyg.read(data, config), config, "")
    if networkx.matches(data):
        layout_keys = config.model_copy(update={"id": networkx.ID, "src": networkx.SRC, "dst": networkx.DST})
        return _tables(discovery.from_frames(networkx.tables(data), layout_keys), config)
    raise InputError(
        f"A graph cannot be read from a {type(data).__name__}. Give a path, "
        "a PyG or NetworkX graph, frames as "
        "{'nodes': ..., 'edges': ...}, or arrays as {'edge_index': ..., 'x': ..., 'y': ...}."
    )


def _read_path(name: str | os.PathLike[str], config: DataConfig) -> Found:
    path = Path(name).expanduser()
    if not path.exists():
        if name == digits.NAME:
            if config.nodes and not config.edges:  # the demo stands in where no edges are named
                raise InputError(discovery.NO_EDGES)
            arrays.check_split_index(config.split_index, 1)
            return _checked(digits.read(), config, "")
        if not isinstance(name, str) or not named.is_name(name):
            near = get_close_matches(str(name), [*named.DATASETS, digits.NAME], n=1, cutoff=0.75)
            hint = (
                f"Did you mean the dataset {near[0]!r}?" if near else "Give the file or folder of the graph."
            )
            raise InputError(f"{path} does not exist. {hint}")
        path = named.fetch(name)
    if is_store(path):
        return Found(open_store(path), config, f"the store {path}")
    if (described := path if suffix(path) == ".toml" else path / layout.FILE_NAME).is_file():
        return _tables(*layout.from_toml(described, config))
    if config.edges is None:
        for reader, keys in _LAYOUTS:
            if reader.matches(path):
                return _checked(reader.read(path, config), config, str(path), keys)
        if npz.matches(path) and (path.is_file() or not discovery.matches(path)):
            return _checked(npz.read(path, config), config, str(path))
        if not discovery.matches(path):
            if tables := discovery.tables_in(path):
                raise InputError(
                    f"{path} holds no graph that gtrain knows: none of its tables ({some(tables)}) "
                    "is called edges. Name the tables with --nodes and --edges."
                )
            raise InputError(
                f"{path} holds no graph that gtrain knows: no nodes.* and edges.* tables, "
                "graph.toml, RDF file, "
                "store or benchmark layout. Name the tables with --nodes and --edges."
            )
    return _tables(discovery.from_path(path, config), config)


def _tables(found: layout.Layout, config: DataConfig) -> Found:
    return _checked(read_layout(found, config), config, "", tuple(DataConfig.model_fields))


def _checked(raw: RawGraph, config: DataConfig, source: str, keys: tuple[str, ...] = ()) -> Found:
    """Refuse a key that the reader has paid no heed to."""
    if config.for_training:
        for key in config.changed():
            if key not in (*GENERAL_KEYS, *keys):
                raise InputError(
                    f"data.{key} is about tables, and {source or 'this data'} has none. Leave it out."
                )
        if config.target not in (None, raw.target) and len(raw.nodes) == 1:
            raise InputError(
                f"data.target={config.target!r}, but the data has only one node type. Leave it out."
            )
    return Found(raw, config, source)
