"""NetworkX graphs, and the GraphML, GML and GEXF files that it reads, as tables of nodes and edges."""

import io
import logging
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from gtrain.errors import InputError
from gtrain.memory import limit
from gtrain.readers.files import open_bytes, open_text
from gtrain.readers.signatures import GEXF, GML, GRAPHML
from gtrain.readers.tables.records import as_text, from_records
from gtrain.readers.tables.table import Table

log = logging.getLogger("gtrain")

ID, SRC, DST = "(node)", "(src)", "(dst)"  # names that no attribute is likely to have
FORMATS = GRAPHML, GML, GEXF
_OBJECT_BYTES = 30  # of memory, for each byte of such a file


def matches(data: Any) -> bool:
    module = sys.modules.get("networkx")  # whoever holds such an object has imported it
    return module is not None and isinstance(data, module.Graph)


def tables(graph: Any, file: Path | None = None) -> dict[str, Table]:
    # GraphML and GEXF may give an attribute a default, which NetworkX keeps apart.
    of_nodes, of_edges = graph.graph.get("node_default", {}), graph.graph.get("edge_default", {})
    nodes = [{ID: str(node), **of_nodes, **own} for node, own in graph.nodes(data=True)]
    edges = [{**of_edges, **own, SRC: str(src), DST: str(dst)} for src, dst, own in graph.edges(data=True)]
    if any("weight" in edge for edge in edges):
        edges = [{"weight": 1} | edge for edge in edges]  # as NetworkX's own algorithms assume
    if not graph.is_directed():
        edges += [edge | {SRC: edge[DST], DST: edge[SRC]} for edge in edges if edge[SRC] != edge[DST]]
    return {
        "nodes": _table(nodes, f"{file} (nodes)" if file else "the graph's nodes", [ID]),
        "edges": _table(edges, f"{file} (edges)" if file else "the graph's edges", [SRC, DST]),
    }


def _table(records: list[dict[str, Any]], source: str, names: list[str]) -> Table:
    return from_records(dict(enumerate(records or [dict.fromkeys(names)])), source)


def read(file: Path, kind: str, label: str | None, encoding: str | None) -> Any:
    """Return the graph in a file. `label` is the attribute to predict, if the user has named one."""
    import networkx  # type: ignore[import-untyped, unused-ignore]

    with open_bytes(file) as stream:
        limit.need(_OBJECT_BYTES * stream.seek(0, 2), f"Reading {file} (whole, unlike CSV or Parquet)")
    with open_text(file, encoding) if kind == GML else open_bytes(file, progress=True) as opened:
        content: Any = opened.read()
    try:
        if kind == GML:  # NetworkX refuses a repeated edge, unless the file calls itself a multigraph
            content = re.sub(r"(?m)^([^\"#\n]*?\bgraph\s*\[)", r"\1 multigraph 1 ", content, count=1)
            graph = networkx.parse_gml(content, label="id")
        else:
            graph = (networkx.read_graphml if kind == GRAPHML else networkx.read_gexf)(io.BytesIO(content))
    except MemoryError:
        raise
    except Exception as error:  # these parsers raise nearly anything
        reason = str(error).partition("\n")[0][:200].rstrip(".")
        raise InputError(f"{file} cannot be read as {kind}: {reason}. Export it again.") from None
    if kind == GRAPHML and len(re.findall(rb"<graph[\s>]", content)) > 1:
        log.warning(f"{file} holds several graphs. Only the first is read, with any groups that yEd made.")
    if kind == GEXF:
        _tidy_gexf(graph, file)
    names = [own.get("label") for own in graph.nodes.values()]
    if kind == GRAPHML or label == "label" or None in names or len(set(map(as_text, names))) < len(names):
        return graph
    # In GML and GEXF, `label` is a node's name, unless it repeats.
    if kind == GML:
        return renamed(graph, "label", file)
    log.info(f"{file}: each node has a 'label' of its own, which is read as the column '(name)'.")
    for own in graph.nodes.values():
        own["(name)"] = own.pop("label")
    return graph


def _tidy_gexf(graph: Any, file: Path) -> None:
    """Drop how nodes are drawn, since colours often show the class, and a label that only repeats the id."""
    counts = Counter(own.get("label") for own in graph.nodes.values())
    drawn = [own.pop("viz", None) for own in graph.nodes.values()]
    for node, own in graph.nodes.items():
        if own.get("label") is None or (own["label"] == node and counts[node] == 1):
            own.pop("label", None)
    if any(drawn):
        log.info(f"{file}: the colours, sizes and places of nodes (viz) are not used.")


def renamed(graph: Any, attribute: str, file: Path) -> Any:
    """Return the graph with this attribute as its ids."""
    import networkx

    names = {node: as_text(own.pop(attribute, None)) for node, own in graph.nodes.items()}
    if not any(names.values()) and attribute in ("id", "label"):  # which are the ids already
        return graph
    counts = Counter(names.values())
    for node, name in names.items():
        if name is None or counts[name] > 1:
            raise InputError(
                f"{file}: the node {node!r} has no {attribute!r} of its own, so that cannot be the id. "
                "Name another attribute with --id (data.id), or none."
            )
    return networkx.relabel_nodes(graph, names)
