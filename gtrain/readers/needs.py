"""What building a graph takes that cannot go to disk: the pieces being worked on, and a few bytes a node."""

from contextlib import AbstractContextManager

import numpy as np

from gtrain.graph.build.raw import Edges, Nodes, RawGraph, build_graph
from gtrain.memory import limit
from gtrain.readers.config import DataConfig

_PIECES = 40 << 20
_A_SMALL_GRAPHS_EDGE = 64  # bytes, until that comes to `_PIECES`
_A_NODE, _AN_EXTRACTED_NODE = 12, 48
_A_DRAWN_NODE = 56  # a labelled one, where gtrain makes a part of the split
_READERS_SHARE = 0.25  # of the room under a bound


def leaving_room() -> AbstractContextManager[None]:
    """While files are read, it is not yet known how many nodes will need room."""
    return limit.reserved(0 if limit.bound() is None else int((1 - _READERS_SHARE) * max(0, limit.room())))


def memory_to_build(raw: RawGraph, config: DataConfig, labelled: int) -> int:
    nodes, edges = sum(each.count for each in raw.nodes), sum(np.size(each.src) for each in raw.edges)
    draws = config.resplit or "val" not in raw.splits or config.train_fraction < 1
    return (
        min(_PIECES, _A_SMALL_GRAPHS_EDGE * (nodes + edges))
        + nodes * (_AN_EXTRACTED_NODE if config.hops else _A_NODE)
        + draws * labelled * _A_DRAWN_NODE
    )


def check_memory(raw: RawGraph, config: DataConfig, labelled: int) -> None:
    build_graph(RawGraph([Nodes(2)], [Edges([1, 0], [1, 0])]))  # so that the kernels are loaded, and counted
    nodes = sum(each.count for each in raw.nodes)
    size = memory_to_build(raw, config, labelled)
    spare = int(size * _READERS_SHARE / (1 - _READERS_SHARE))
    limit.need(size, f"Building a graph of {nodes:,} nodes", spare=spare)
