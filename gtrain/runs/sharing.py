"""One copy of the graph for all ranks of a machine."""

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from gtrain.distributed.ranks import Ranks
from gtrain.graph.graph import Graph
from gtrain.graph.store import is_store, open_store, write_store
from gtrain.memory.scratch import OTHER_SCRATCH, scratch_folder


def shared_graph(ranks: Ranks, source: Any, keys: Mapping[str, Any], read: Callable[[], Graph]) -> Graph:
    """The machine's first rank reads the files into a store, which all its ranks map.

    The store is removed at once, and its maps outlive it, so a killed job leaves nothing behind.
    """
    is_path = isinstance(source, str | os.PathLike)
    in_files = source is None or (is_path and not is_store(Path(source).expanduser()))
    asked = ranks.gather("the data", repr((source, keys)) if in_files else None)
    # A rank that names other data reads that, so that the difference is found.
    sharers = [rank for rank in ranks.local if in_files and asked[rank] == asked[ranks.rank]]
    with ExitStack() as stack:
        store = None
        if len(sharers) > 1 and ranks.rank == sharers[0]:
            aside = tempfile.TemporaryDirectory(
                prefix="gtrain-", dir=scratch_folder(), ignore_cleanup_errors=True
            )
            write_store(read(), store := Path(stack.enter_context(aside), "store"), OTHER_SCRATCH)
        store = ranks.gather("the store", store)[sharers[0] if sharers else ranks.rank]
        graph = open_store(store) if store and is_store(store) else read()
        ranks.gather("the graph", None)
    return graph
