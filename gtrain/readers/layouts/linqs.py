"""The LINQS layout (Sen et al. 2008): `NAME.content` has ids, words and classes, `NAME.cites` edges."""

from pathlib import Path

from gtrain.errors import InputError
from gtrain.graph.build import PLAIN_TYPE, RawGraph
from gtrain.readers.config import DataConfig
from gtrain.readers.files import need
from gtrain.readers.tables.feature_files import read_matrix
from gtrain.readers.tables.header import Expected
from gtrain.readers.tables.layout import EdgeTable, End, Layout, NodeTable
from gtrain.readers.tables.read import read_layout
from gtrain.readers.tables.sources import read_table


def _contents(path: Path) -> list[Path]:
    return sorted([*path.glob("*.content"), *path.glob("*.content.gz")]) if path.is_dir() else []


def matches(path: Path) -> bool:
    return bool(_contents(path))


def read(path: Path, config: DataConfig) -> RawGraph:
    content = _contents(path)[0]
    cites = need(path, content.name.removesuffix(".gz").removesuffix("content") + "cites")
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
