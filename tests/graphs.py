"""Small, directed, irregular graphs for tests, and dense views of them."""

import numpy as np
import scipy.sparse
import torch

from gtrain import load_graph
from gtrain.graph.build.raw import Edges, Nodes, RawGraph, build_graph


def _ends(rng, count, edges):
    return (rng.random(edges) ** 2 * count).astype(int)  # a few hubs, and some nodes left out


def _split(rng, count):
    train, val, test = np.split(rng.permutation(count), [count // 2, count * 3 // 4])
    return {"train": train, "val": val, "test": test}


def plain_arrays(seed=0, nodes=60, edges=200, width=7, classes=3, weighted=False, sparse=False):
    """Features tell the class, so that a model can learn."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(nodes) % classes
    x = rng.normal(size=(nodes, width)).astype(np.float32)
    x[np.arange(nodes), y % width] += 3
    arrays = {
        "edge_index": np.stack([rng.integers(nodes, size=edges), _ends(rng, nodes, edges)]),
        "x": scipy.sparse.csr_array(x * (x > 0.3)) if sparse else x,
        "y": y,
    }
    if weighted:
        arrays["edge_weight"] = rng.uniform(0.2, 3, edges)
    return arrays | {f"{name}_idx": members for name, members in _split(rng, nodes).items()}


def plain_graph(seed=0, directed=True, **options):
    return load_graph(plain_arrays(seed, **options), directed=directed)


def typed_graph(seed=0, directed=False, papers=40, weighted=False, multi_label=False):
    """Dense papers, sparse venues and featureless authors; parallel and empty relations."""
    rng = np.random.default_rng(seed)
    plain = plain_arrays(seed, nodes=papers, width=5)
    counts = {"paper": papers, "author": papers // 2, "venue": 4}

    def relation(name, src, dst, edges):
        weight = rng.uniform(0.2, 3, edges) if weighted else None
        return Edges(_ends(rng, counts[src], edges), _ends(rng, counts[dst], edges), weight, name, src, dst)

    nodes = [
        Nodes(counts["author"], name="author"),
        Nodes(papers, plain["x"], name="paper"),
        Nodes(4, scipy.sparse.eye_array(4), name="venue"),
    ]
    edges = [
        relation("cites", "paper", "paper", 2 * papers),
        relation("extends", "paper", "paper", papers),
        relation("writes", "author", "paper", 2 * papers),
        relation("prints", "venue", "paper", papers),
        relation("edits", "author", "venue", 0),
    ]
    labels = (plain["x"][:, :3] > 1).astype(int) if multi_label else plain["y"]
    raw = RawGraph(nodes, edges, labels, _split(rng, papers), target="paper")
    return build_graph(raw, directed=directed)


def dense_relations(graph):
    """Return weights as (relations, destinations, sources)."""
    rows = np.repeat(np.arange(graph.num_nodes), np.diff(graph.indptr))
    dense = np.zeros((max(1, len(graph.relations)), graph.num_nodes, graph.num_nodes))
    relations = 0 if graph.edge_relations is None else graph.edge_relations
    dense[relations, rows, graph.indices] = 1 if graph.edge_weights is None else graph.edge_weights
    return torch.from_numpy(dense)


def weights_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
