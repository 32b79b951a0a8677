"""Which file holds which of a graph's tables, from a `graph.toml` or the `data.*` keys."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from gtrain.errors import InputError, unknown
from gtrain.graph.build.raw import PLAIN_TYPE
from gtrain.readers.config import DataConfig, Kinds, Name
from gtrain.readers.files import open_text
from gtrain.readers.tables.formats import split_sheet
from gtrain.settings import Settings

FILE_NAME = "graph.toml"
# The `data.*` keys that may stand at the top of a graph.toml: those that describe the files.
_FILE_WIDE = (
    *("unknown_ids", "label_separator", "unlabelled", "label_predicate", "drop_relations"),
    *("header", "encoding", "decimal", "day_first", "split_time"),
)
# The `data.*` keys that describe the table of the target type.
NODE_KEYS = ("id", "label", "split", "features", "columns", "labels", "feature_file", "train", "val", "test")
_SOURCES = ("file", "labels", "feature_file", "train", "val", "test")


class NodeTable(Settings):
    """The keys mean what the `data.*` keys of these names do. A file may also be a frame."""

    section: ClassVar[str] = "nodes.TYPE"
    file: Any = None
    id: Name | None = None
    label: Name | None = None
    split: Name | None = None
    features: Kinds | None = None
    columns: Kinds | None = None
    labels: Any = None
    feature_file: Any = None
    train: Any = None
    val: Any = None
    test: Any = None


class End(Settings):
    """One end of an edge table: its node type and its column."""

    section: ClassVar[str] = "edges.src"
    type: Name = PLAIN_TYPE
    column: Name | None = None


class EdgeTable(Settings):
    """One `[[edges]]` section of a graph.toml."""

    section: ClassVar[str] = "edges"
    file: Any
    relation: Name | None = None
    relation_column: Name | None = None
    weight: Name | None = None
    src: End = End()
    dst: End = End()


class Layout(Settings):
    """The tables of a graph, and the node type to classify."""

    target: Name
    nodes: dict[str, NodeTable]
    edges: list[EdgeTable]


def locate(source: Any, folder: Path | None) -> Any:
    """Return a file's name as a path, in `folder` if it is there. Frames and arrays stay as they are."""
    if not isinstance(source, str | Path):
        return source
    path = Path(source).expanduser()
    elsewhere = folder is None or (
        not split_sheet(folder / path)[0].exists() and split_sheet(path)[0].exists()
    )
    return path if elsewhere or folder is None else folder / path


def from_toml(file: Path, config: DataConfig) -> tuple[Layout, DataConfig]:
    with open_text(file) as stream:
        text = stream.read()
    try:
        return described(tomllib.loads(text), config, file.parent)
    except (tomllib.TOMLDecodeError, InputError) as error:
        raise InputError(f"{file}: {error}") from None


def described(table: Mapping[str, Any], config: DataConfig, folder: Path | None) -> tuple[Layout, DataConfig]:
    """Return the layout in a graph.toml or a dict of that shape. The user's `data.*` keys win over it."""
    for key in table:
        if key not in (allowed := ("target", "nodes", "edges", *_FILE_WIDE)):
            raise unknown("key", key, allowed)
    for key in ("nodes", "edges", "src", "dst", "relation_column", "weight"):
        if getattr(config, key) is not None:
            raise InputError(
                f"data.{key} does not say which table it is about. Set it in the table's section."
            )
    config = config.overriding(**{key: table[key] for key in ("target", *_FILE_WIDE) if key in table})
    nodes, edges = table.get("nodes", {}), table.get("edges")
    if not isinstance(nodes, Mapping) or not all(isinstance(spec, Mapping) for spec in nodes.values()):
        raise InputError("Give each node type a section of its own, such as [nodes.paper].")
    if not isinstance(edges, list) or not edges or not all(isinstance(spec, Mapping) for spec in edges):
        raise InputError("Give each edge table a section [[edges]], with two brackets.")
    target = config.target or _only(
        [name for name, spec in nodes.items() if {"label", "labels"} & set(spec)], nodes
    )
    own = {key: value for key, value in config.changed().items() if key in NODE_KEYS}
    tables = [_edge_table(spec, target if len(nodes) <= 1 else None, folder) for spec in edges]
    types = dict.fromkeys([*nodes, *(end.type for spec in tables for end in (spec.src, spec.dst))])
    if target not in types:
        raise unknown("target", target, types)
    specs = {name: {**nodes.get(name, {}), **(own if name == target else {})} for name in types}
    located = {name: NodeTable(**with_paths(spec, folder)) for name, spec in specs.items()}
    return Layout(target=target, nodes=located, edges=tables), config


def with_paths(spec: Mapping[str, Any], folder: Path | None) -> dict[str, Any]:
    return {key: locate(value, folder) if key in _SOURCES else value for key, value in spec.items()}


def _only(labelled: list[str], nodes: Mapping[str, Any]) -> str:
    if len(labelled) != 1 and len(nodes) != 1:
        raise InputError('Name the node type to classify, as in target = "paper".')
    return (labelled or list(nodes))[0]


def _edge_table(spec: Mapping[str, Any], only_type: str | None, folder: Path | None) -> EdgeTable:
    ends: dict[str, Any] = {}
    for key in ("src", "dst"):
        end = spec.get(key, {})
        end = {"type": only_type, **(end if isinstance(end, Mapping) else {"column": end})}
        if end["type"] is None:
            raise InputError(
                f'Each [[edges]] needs the type of its {key}: {key} = {{ type = "paper", column = "id" }}.'
            )
        ends[key] = End(**end)
    if "relation" in spec and "relation_column" in spec:
        raise InputError("An [[edges]] section has both relation and relation_column. Keep one.")
    return EdgeTable(**with_paths(spec, folder) | ends)
