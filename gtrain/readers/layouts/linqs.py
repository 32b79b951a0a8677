"""The LINQS layout (Sen et al. 2008): `NAME.content` has ids, words and classes, `NAME.cites` edges."""

import logging
from pathlib import Path

from gtrain.errors import InputError
from gtrain.graph.build.raw import PLAIN_TYPE, RawGraph
from gtrain.readers.columns.column import some
from gtrain.readers.config import DataConfig
from gtrain.readers.files import find, need, suffix
from gtrain.readers.tables.feature_files import read_matrix
from gtrain.readers.tables.formats import read_table
from gtrain.readers.tables.header import Expected
from gtrain.readers.tables.layout import EdgeTable, End, Layout, NodeTable, locate
from gtrain.readers.tables.read import read_layout

log = logging.getLogger("gtrain")

FILES = ("*.content", "*.content.gz", "*.cites", "*.cites.gz")


def _contents(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted([*path.glob("[!.]*.content"), *path.glob("[!.]*.content.gz")])
    return [path] if suffix(path) == ".content" and find(path.parent, _cites_name(path)) else []


def _cites_name(content: Path) -> str:
    return content.name.removesuffix(".gz").removesuffix("content") + "cites"


def matches(path: Path) -> bool:
    return bool(_contents(path))


def read(path: Path, config: DataConfig) -> RawGraph:
    content, *others = _contents(path)
    if config.nodes:
        content = locate(config.nodes, content.parent)
    elif others:
        log.warning(
            f"Not used in {path}: {some(file.name for file in others)}, with their .cites files. "
            f"data.nodes={others[0].name} reads that graph, and 'data.nodes=*.content' all as one."
        )
    if "*" in content.name:
        cites = content.with_name(_cites_name(content) + "*")
    else:
        cites = need(content.parent, _cites_name(content))
        paired = {cites, *(find(file.parent, _cites_name(file)) for file in _contents(path))}
        if left := sorted(file.name for file in path.glob("[!.]*.cites*") if file not in paired):
            log.warning(f"Not used in {path}: {some(left)}. 'data.nodes=*.content' reads all .cites files.")
    config = config.overriding(header=False, unknown_ids="drop")  # the published files cite absent papers
    table = read_table(content, Expected("nodes", header=False, encoding=config.encoding))
    if len(table.columns) < 3:
        raise InputError(f"{content} must hold an id, features and a class in each row.")
    first, *words, last = table.columns
    matrix = read_matrix(table.only(words), "point")
    table = table.only([first, last])
    nodes = NodeTable(file=table, id=first, label=last, feature_file=matrix)
    edges = EdgeTable(file=cites, src=End(column="2"), dst=End(column="1"))  # the cited paper comes first
    return read_layout(Layout(target=PLAIN_TYPE, nodes={PLAIN_TYPE: nodes}, edges=[edges]), config)
