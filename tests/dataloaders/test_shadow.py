from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch_geometric.utils import k_hop_subgraph

import gtrain
from gtrain import Trainer
from gtrain.dataloaders import Loader
from gtrain.kernels.sparse import entry_rows
from gtrain.models import build_model
from tests.dataloaders.variants import draws, graph_of, pairs_of
from tests.graphs import plain_graph, typed_graph


@pytest.mark.parametrize("directed", [False, True])
def test_a_deep_model_sees_only_the_induced_scope(directed):
    graph = plain_graph(directed=directed)
    model, trainer = build_model(graph, name="sage", layers=3, hidden=8), Trainer()
    sampler = {"name": "shadow", "scope": "hops", "fanouts": [-1]}
    together = trainer.inference(model, Loader(graph, sampler, "test")).logits
    edge_index = torch.from_numpy(np.stack([graph.indices, entry_rows(graph.indptr)])).long()
    for row, node in enumerate(graph.splits["test"]):
        inside = k_hop_subgraph(int(node), 1, edge_index, num_nodes=graph.num_nodes)[3]
        alone = trainer.full_graph_inference(model, graph.keep_edges(inside.numpy()))["test"].logits[row]
        torch.testing.assert_close(together[row], alone, atol=1e-4, rtol=1e-4)


def test_scopes_share_no_messages():
    graph = typed_graph()
    model = build_model(graph, name="rgcn", hidden=8)
    loaders = (Loader(graph, {"name": "shadow", "top": 3, "batch_size": size}, "test") for size in (1, 99))
    torch.testing.assert_close(*(Trainer().inference(model, loader).logits for loader in loaders))


@pytest.mark.parametrize(("options", "size"), [({"top": 4}, 5), ({"scope": "hops", "fanouts": [3]}, 4)])
def test_each_scope_has_the_asked_size(options, size):
    graph = graph_of([(a, b) for a in range(9) for b in range(a)], 9)
    (batch,) = draws(graph, {"name": "shadow", **options}, 1, hops=2)
    assert len(batch.input_nodes) == 9 * size and batch.blocks[0].num_edges == 9 * size * (size - 1)


def test_a_run_is_also_scored_through_its_scopes(tmp_path):
    run = gtrain.train(plain_graph(), out=tmp_path, sampler="shadow", train={"epoch_max": 1})
    assert run.metrics["sampled"]["val"]["accuracy"] == run.history[0]["val_accuracy"]


@pytest.mark.parametrize("scope", ["pagerank", "hops"])
def test_scopes_are_right_where_numpy_counts_in_32_bits(scope, monkeypatch):
    """As numpy 1 does on Windows: an output node's position times the number of nodes passes 2**31."""
    graph = graph_of([(node, node + 1) for node in range(0, 70_000, 2)], 70_000)
    narrow = SimpleNamespace(
        **vars(np) | {"arange": lambda stop, dtype=np.int32: np.arange(stop, dtype=dtype)}
    )
    monkeypatch.setattr("gtrain.graph.subgraph.np", narrow)
    monkeypatch.setattr("gtrain.dataloaders.shadow.np", narrow)
    (batch,) = draws(graph, {"name": "shadow", "scope": scope, "batch_size": 70_000}, 1, hops=1)
    assert set(pairs_of(batch.blocks[0])) == {(node ^ 1, node) for node in range(70_000)}
