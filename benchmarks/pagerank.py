"""Time PageRank from every training node, in turn with PyG's `get_ppr`, and compare the scores.

    python benchmarks/pagerank.py GRAPH [--rounds 3]

Both are warm, and use all cores. PyG returns the nodes that it pushed from; gtrain is timed both for the
top 16, as its samplers ask, and for every node that it met, which is more than PyG returns.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch_geometric.utils import get_ppr

from gtrain import Graph, load_graph
from gtrain.arrays import Array
from gtrain.dataloaders.pagerank import EPS, RESTART, TOP, pagerank
from gtrain.kernels.sparse import entry_rows


def contenders(graph: Graph) -> dict[str, Callable[[Array], Any]]:
    edge_index = torch.from_numpy(np.stack([entry_rows(graph.indptr), graph.indices])).long()
    return {
        "PyG": lambda nodes: get_ppr(
            edge_index, RESTART, EPS, torch.from_numpy(nodes).long(), graph.num_nodes
        ),
        f"gtrain, top {TOP}": lambda nodes: pagerank(graph, nodes, TOP, RESTART, EPS),
        "gtrain, every score": lambda nodes: pagerank(graph, nodes, graph.num_nodes, RESTART, EPS),
    }


def compare(graph: Graph, nodes: Array, work: dict[str, Callable[[Array], Any]]) -> None:
    """Print each one's error against power iteration. Pushing allows `EPS` times the node's degree."""
    count, degrees = graph.num_nodes, np.maximum(np.diff(graph.indptr), 1)
    walk = scipy.sparse.csr_array((1 / degrees[graph.indices], graph.indices, graph.indptr), (count, count))
    exact = np.zeros((count, len(nodes)))
    for _ in range(50):
        exact = (1 - RESTART) * (walk @ exact)
        exact[nodes, np.arange(len(nodes))] += RESTART
    (starts, columns), values = work["PyG"](nodes)
    theirs = np.zeros_like(exact.T)
    theirs[np.searchsorted(nodes, starts), columns] = values
    ours = work["gtrain, every score"](nodes).to_scipy().toarray()
    for name, gap in (("PyG", exact.T - theirs), ("gtrain", exact.T - ours), ("between them", ours - theirs)):
        worst, total = np.abs(gap / degrees).max() / EPS, np.abs(gap).sum(axis=1).mean()
        print(f"{name}: largest error {worst:.2f} of the tolerance, mean error of a row {total:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("graph", help="read as undirected; its edges must have no weights or relations")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    graph = load_graph(options.graph)
    work, nodes = contenders(graph), graph.splits["train"]
    compare(graph, nodes[:: len(nodes) // 32 + 1].copy(), work)  # which also warms both up
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(options.rounds):
        for name, run in work.items():
            started = time.perf_counter()
            run(nodes)
            seconds[name].append(time.perf_counter() - started)
    print(f"{len(nodes):,} start nodes, {graph.num_edges:,} edges, {torch.get_num_threads()} threads")
    for name, times in seconds.items():
        median, each = statistics.median(times), ", ".join(f"{t:.2f}" for t in times)
        ratio = statistics.median(seconds["PyG"]) / median
        print(f"{name}: {median:.2f} s ({each}), {ratio:.1f} times PyG's speed")


if __name__ == "__main__":
    main()
