"""A file of ids: one a line, or a table with a column of them."""

from pathlib import Path

from gtrain.arrays import Array
from gtrain.errors import InputError
from gtrain.graph.graph import Graph
from gtrain.graph.ids import Ids
from gtrain.readers.tables.header import Expected
from gtrain.readers.tables.numbering import id_column
from gtrain.readers.tables.sources import read_table
from gtrain.readers.tables.table import ID


def read_ids(file: Path, graph: Graph) -> Array:
    """Return the target nodes that a file lists, in its order and with its repeats."""
    ids = Ids.of(graph.target.ids, graph.target.count)
    names = [*filter(None, [graph.options.get("id")]), *ID]
    table = read_table(Path(file), Expected("ids", [names], [ids], encoding=graph.options.get("encoding")))
    if not len(table):
        raise InputError(f"{file} lists no node of the graph. Give one id a line.")
    column = table[id_column(table, names, ids)]
    if ((nodes := ids.match(column.ids())) < 0).any():
        raise column.fail(int(nodes.argmin()), f"is no node of the type {graph.target.name!r}. Correct it.")
    return nodes
