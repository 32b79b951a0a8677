import numpy as np
import pytest
import torch
from torch_geometric.nn import GraphSAGE, HeteroConv, SAGEConv

from gtrain.dataloaders import Loader
from gtrain.graph.build.raw import Edges, Nodes, RawGraph, build_graph
from tests.dataloaders.variants import SMALL, each_sampler, pairs_of
from tests.graphs import dense_relations, plain_arrays, plain_graph, typed_graph


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("sampler", [SMALL["full"], {"name": "shadow", "scope": "hops", "fanouts": [-1, -1]}])
def test_a_pyg_model_gives_its_whole_graph_answer(sampler, sparse):
    arrays, model = plain_arrays(sparse=sparse), GraphSAGE(7, 8, 2)
    x = torch.from_numpy(arrays["x"].toarray() if sparse else arrays["x"])
    whole = model(x, torch.from_numpy(arrays["edge_index"]).unique(dim=1))
    for batch in Loader(plain_graph(sparse=sparse), sampler, hops=2):
        data = batch.to_pyg()
        outputs = data.n_id[: data.batch_size]
        torch.testing.assert_close(model(data.x, data.edge_index)[: data.batch_size], whole[outputs])
        assert np.array_equal(data.y, arrays["y"][outputs])


@each_sampler
def test_the_edges_are_those_of_all_blocks(sampler):
    graph = plain_graph(weighted=True)
    for batch in Loader(graph, sampler, hops=2):
        data = batch.to_pyg()
        sources, destinations = data.n_id[data.edge_index]
        pairs = set(zip(sources.tolist(), destinations.tolist(), strict=True))
        assert data.validate() and pairs == {pair for block in batch.blocks for pair in pairs_of(block)}
        assert data.edge_index.unique(dim=1).shape == data.edge_index.shape
        assert torch.equal(data.edge_weight.double(), dense_relations(graph)[0, destinations, sources])


def test_only_weights_that_all_layers_share_come_along():
    batch = next(iter(Loader(plain_graph(), SMALL["saint"])))
    data, block = batch.to_pyg(), batch.blocks[0]
    theirs = zip(map(tuple, data.n_id[data.edge_index].T.tolist()), data.edge_norm.tolist(), strict=True)
    assert dict(theirs) == dict(zip(pairs_of(block), block.scale, strict=True))
    assert np.array_equal(data.loss_weight, batch.loss_weights)
    assert "edge_norm" not in next(iter(Loader(plain_graph(), SMALL["ladies"]))).to_pyg()


@pytest.mark.parametrize("hops", [0, 1, 2])
def test_several_types_give_hetero_data_with_every_type_and_relation(hops):
    graph = typed_graph(weighted=True)
    dense, starts = (
        dense_relations(graph),
        dict(zip(["paper", "author", "venue"], graph.type_starts, strict=False)),
    )
    for batch in Loader(graph, {"name": "full", "batch_size": 3}, hops=hops):
        data = batch.to_pyg()
        assert np.array_equal(data["paper"].n_id[: data["paper"].batch_size], batch.output_nodes)
        assert "x" not in data["author"] and torch.equal(data["venue"].x, torch.eye(4)[data["venue"].n_id])
        assert (
            len(data.edge_types) == len(graph.relations)
            and ("paper", "rev_writes", "author") in data.edge_types
        )
        assert data.num_edges == (batch.blocks[0].num_edges if hops else 0)
        for weights, ((src, _, dst), store) in zip(dense, data.edge_items(), strict=True):
            sources = data[src].n_id[store.edge_index[0]] + starts[src]
            destinations = data[dst].n_id[store.edge_index[1]] + starts[dst]
            assert torch.equal(store.edge_weight.double(), weights[destinations, sources])
    conv = HeteroConv({key: SAGEConv(-1, 2) for key in data.edge_types if "author" not in key})
    assert conv(data.x_dict, data.edge_index_dict)["paper"].shape == (data["paper"].num_nodes, 2)


@pytest.mark.parametrize("other_types", [[], [Nodes(1, name="m")]])
def test_relations_stay_apart(other_types):
    edges = [Edges([0], [dst], None, name, "n", "n") for name, dst in (("r", 1), ("rev_r", 2))]
    splits = {"train": [0, 1, 2], "val": [], "test": []}
    raw = RawGraph([Nodes(3, name="n"), *other_types], edges, [0, 1, 0], splits, target="n")
    (batch,) = Loader(graph := build_graph(raw, directed=False), "full")
    ours, whole = batch.to_pyg(), graph.to_pyg()
    assert ours.metadata() == whole.metadata() and len(ours.edge_types) == 4
    assert all(torch.equal(ours[key].edge_index, whole[key].edge_index) for key in whole.edge_types)
