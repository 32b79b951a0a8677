"""NetworkX graphs, as a node table and an edge table of their attributes."""

import sys
from typing import Any

from gtrain.readers.tables.records import from_records
from gtrain.readers.tables.table import Table

ID, SRC, DST = "(node)", "(src)", "(dst)"  # names that no attribute is likely to have


def matches(data: Any) -> bool:
    module = sys.modules.get("networkx")  # whoever holds such an object has imported it
    return module is not None and isinstance(data, module.Graph)


def tables(graph: Any) -> dict[str, Table]:
    nodes = [{ID: str(node), **attributes} for node, attributes in graph.nodes(data=True)]
    edges = [{**attributes, SRC: str(src), DST: str(dst)} for src, dst, attributes in graph.edges(data=True)]
    if any("weight" in edge for edge in edges):
        edges = [{"weight": 1} | edge for edge in edges]  # as NetworkX's own algorithms assume
    if not graph.is_directed():
        edges += [edge | {SRC: edge[DST], DST: edge[SRC]} for edge in edges if edge[SRC] != edge[DST]]
    return {"nodes": _table(nodes, "nodes", [ID]), "edges": _table(edges, "edges", [SRC, DST])}


def _table(records: list[dict[str, Any]], role: str, names: list[str]) -> Table:
    return from_records(dict(enumerate(records or [dict.fromkeys(names)])), f"the graph's {role}")
