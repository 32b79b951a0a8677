import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData

from gtrain import load_graph
from tests.graphs import dense_relations, plain_graph, typed_graph

GRAPHS = {
    "plain": (plain_graph(weighted=True), Data),
    "sparse": (plain_graph(sparse=True, directed=False), Data),
    "typed": (typed_graph(weighted=True), HeteroData),
    "multi-label": (typed_graph(directed=True, multi_label=True), HeteroData),
}


@pytest.mark.parametrize(("graph", "kind"), GRAPHS.values(), ids=GRAPHS)
def test_a_graph_comes_back_from_pyg_unchanged(graph, kind):
    data = graph.to_pyg()
    assert type(data) is kind
    assert data.validate()
    again = load_graph(data, directed=True)
    assert torch.equal(dense_relations(again), dense_relations(graph))
    np.testing.assert_equal((again.labels, dict(again.splits)), (graph.labels, dict(graph.splits)))
    for old, new in zip(graph.node_types, again.node_types, strict=True):
        assert (old.name, old.count, old.features is None) == (new.name, new.count, new.features is None)
        assert old.features is None or torch.equal(old.features.densified(), new.features.densified())


def test_added_reverses_are_named_as_pyg_names_them():
    data = typed_graph().to_pyg()
    forward, backward = data["writes"].edge_index, data["paper", "rev_writes", "author"].edge_index
    assert sorted(forward.T.tolist()) == sorted(backward.flip(0).T.tolist())
