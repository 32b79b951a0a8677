import numpy as np
import pytest
import torch
from torch_geometric import nn as pyg

import gtrain
from gtrain import InputError, Trainer, chunked_pass
from gtrain.dataloaders import Loader
from gtrain.models import build_model
from tests.graphs import dense_relations, plain_arrays, plain_graph, typed_graph


class NeighbourSum(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.map = torch.nn.Linear(inputs, outputs)

    def forward(self, block, x):
        src, dst = torch.from_numpy(block.edge_index()).to(x.device)
        return self.map(x[: block.num_destinations].index_add(0, dst, x[src]))


def whole_graph(model, graph, call):
    (batch,) = Loader(graph, "full", [0], hops=0)
    x = (
        model.eval()
        .encoder(type(batch.inputs).gather(graph, np.arange(graph.num_nodes, dtype=np.int32)))
        .dense()
    )
    first, last = model.stages
    return call(last.layer.module, first.activation(call(first.layer.module, x)))[: graph.target.count]


@pytest.mark.parametrize(
    "layer", [pyg.SAGEConv, pyg.GATv2Conv, pyg.TransformerConv, "torch_geometric.nn:GraphConv"]
)
@pytest.mark.parametrize("graph", [plain_graph(sparse=True), typed_graph()], ids=["plain", "typed"])
def test_a_pyg_layer_trains_and_is_inferred_exactly(layer, graph):
    model = build_model(graph, name=layer, hidden=8, dropout=0)
    history = Trainer(epoch_max=10, lr=0.02).train(model, Loader(graph, "neighbor"))
    assert history[-1]["train_loss"] < history[0]["train_loss"]
    pairs = dense_relations(graph).sum(dim=0).nonzero().T.flip(0)
    expected = whole_graph(model, graph, lambda module, x: module(x, pairs))
    torch.testing.assert_close(chunked_pass(model, graph, chunk_bytes=3000), expected, atol=1e-4, rtol=1e-4)


def test_a_pyg_layer_is_given_relations_and_weights():
    graph = typed_graph()
    relation, dst, src = dense_relations(graph).nonzero().T
    model = build_model(graph, name=pyg.RGCNConv, hidden=8)
    expected = whole_graph(model, graph, lambda module, x: module(x, torch.stack([src, dst]), relation))
    torch.testing.assert_close(chunked_pass(model, graph, chunk_bytes=3000), expected)

    graph = plain_graph(weighted=True)
    dense = dense_relations(graph)[0].float()
    dst, src = dense.nonzero().T
    model = build_model(graph, name=pyg.GraphConv, hidden=8, options={"aggr": "max"})
    assert model.stages[0].layer.module.aggr == "max"
    expected = whole_graph(
        model, graph, lambda module, x: module(x, torch.stack([src, dst]), dense[dst, src])
    )
    torch.testing.assert_close(chunked_pass(model, graph, chunk_bytes=3000), expected)


def test_a_module_of_block_and_rows():
    graph = plain_graph()
    model, adjacency = build_model(graph, name=NeighbourSum, hidden=8), dense_relations(graph)[0].float()
    expected = whole_graph(model, graph, lambda module, x: module.map(x + adjacency @ x))
    torch.testing.assert_close(chunked_pass(model, graph, chunk_bytes=1000), expected)


def test_a_layer_class_is_saved_as_its_import_path(tmp_path):
    run = gtrain.train(plain_arrays(), out=tmp_path / "run", model=pyg.SAGEConv, train={"epoch_max": 1})
    assert 'name = "torch_geometric.nn.conv.sage_conv:SAGEConv"' in (run.path / "config.toml").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": pyg.GCNConv}, "GCNConv failed on a bipartite block"),
        ({"name": pyg.GATConv, "options": {"heads": 2}}, "returned the shape"),
        ({"name": pyg.SAGEConv(7, 3)}, "Give its class"),
        ({"name": NeighbourSum, "options": {"depth": 1}}, "cannot be called"),
        ({"name": "nowhere:Layer"}, "cannot be imported"),
    ],
)
def test_a_layer_that_cannot_work_is_refused(options, message):
    graph = plain_graph()
    with pytest.raises(InputError, match=message):
        chunked_pass(build_model(graph, hidden=8, **options), graph)
