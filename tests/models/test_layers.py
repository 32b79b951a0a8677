from dataclasses import replace

import numpy as np
import pytest
import torch
from torch_geometric import nn as pyg

from gtrain import InputError, chunked_pass, load_graph
from gtrain.dataloaders import FullSampler, Loader
from gtrain.graph.build.raw import Edges, Nodes, RawGraph, build_graph
from gtrain.graph.hops import full_block
from gtrain.kernels import backend
from gtrain.kernels.cpu import linear
from gtrain.kernels.ops import aggregate
from gtrain.kernels.rows import Rows
from gtrain.models import build_model
from gtrain.models.activation import Activation
from gtrain.models.registry import LAYERS
from tests.graphs import dense_relations, plain_arrays, plain_graph, typed_graph
from tests.pairs import each_pair
from tests.reference import scrambled


def everything(graph):
    return full_block(graph, np.arange(graph.num_nodes, dtype=np.int32))


def first_layer(graph, name, **options):
    return scrambled(build_model(graph, name=name, hidden=8, heads=2, **options)).stages[0].layer


def pyg_twin(name, layer):
    if name == "gcn":
        twin, weights = pyg.GCNConv(7, 8), {"lin.weight": layer.weight.T, "bias": layer.bias}
    elif name == "sage":
        left, right = layer.weight.T.chunk(2)
        twin, weights = (
            pyg.SAGEConv(7, 8),
            {"lin_l.weight": left, "lin_l.bias": layer.bias, "lin_r.weight": right},
        )
    elif name == "gat":
        twin, weights = pyg.GATConv(7, 4, heads=2), {"lin.weight": layer.weight.T, "bias": layer.bias}
        weights |= {"att_src": layer.attention[:1], "att_dst": layer.attention[1:]}
    twin.load_state_dict(weights)
    return twin


@pytest.mark.parametrize("name", ["gcn", "sage", "gat"])
@pytest.mark.parametrize("seed", range(3))
def test_layer_equals_pygs(name, seed):
    # On a directed graph PyG's GCNConv takes in-degrees at both ends; the dense formula covers that case.
    graph = plain_graph(seed, directed=name != "gcn")
    layer, block, x = first_layer(graph, name), everything(graph), graph.target.features
    expected = pyg_twin(name, layer)(x.dense(), torch.from_numpy(block.edge_index()))
    torch.testing.assert_close(layer(block, x), expected)
    torch.testing.assert_close(layer.combine(block, Rows(layer.project(x))), expected)


def test_directed_random_walk_gcn_equals_pygs_with_its_edge_weights():
    graph = plain_graph()
    layer, x = first_layer(graph, "gcn", adjacency="random_walk"), graph.target.features
    looped = dense_relations(graph)[0].float().fill_diagonal_(1)
    dst, src = looped.nonzero().T
    twin = pyg_twin("gcn", layer)
    twin.normalize = False
    expected = twin(x.dense(), torch.stack([src, dst]), 1 / looped.sum(dim=1)[dst])
    torch.testing.assert_close(layer(everything(graph), x), expected)


@pytest.mark.parametrize("bases", [None, 2])
def test_rgcn_equals_pygs(bases):
    rng = np.random.default_rng(0)
    arrays = {"edge_index": rng.integers(30, size=(2, 150)), "edge_type": rng.integers(4, size=150)}
    graph = load_graph(arrays | {"x": torch.randn(30, 7), "y": np.arange(30) % 2}, directed=True)
    layer, block, x = first_layer(graph, "rgcn", bases=bases), everything(graph), graph.target.features
    twin = pyg.RGCNConv(7, 8, 4, num_bases=bases)
    weights = {"weight": layer.weight, "root": layer.root[0], "bias": layer.bias}
    twin.load_state_dict(weights | ({"comp": layer.mixture} if bases else {}))
    expected = twin(x.dense(), torch.from_numpy(block.edge_index()), torch.from_numpy(block.relations).long())
    torch.testing.assert_close(layer(block, x), expected)


def test_rgcn_multiplies_only_by_the_relations_in_the_block(monkeypatch):
    if not backend.compiled(torch.device("cpu")):
        pytest.skip("it counts the compiled path's products")
    edges = [Edges([n], [n + 1], name=str(n)) for n in range(300)]
    graph = build_graph(RawGraph([Nodes(301, np.ones(301))], edges, np.arange(301) % 2), directed=True)
    rows, product = [], linear.product
    monkeypatch.setattr(linear, "product", lambda x, *a, **k: rows.append(len(x)) or product(x, *a, **k))
    chunked_pass(build_model(graph, name="rgcn", layers=1), graph, [10, 20])
    assert rows == [1, 1, 2]  # two relations, and the roots


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "graph", [plain_graph(), plain_graph(sparse=True), typed_graph(weighted=True)], ids=str
)
def test_a_models_gradients_equal_the_twins(name, graph):
    model = scrambled(build_model(graph, name=name, hidden=8, layers=3, dropout=0, residual=True, bases=2))
    (batch,) = Loader(graph, FullSampler(), hops=model.hops)
    gradients = []
    for chosen in ("auto", "torch"):
        model.zero_grad()
        with backend.using(chosen):
            model.train()(batch).square().mean().backward()
        gradients.append({k: p.grad.to_dense() for k, p in model.named_parameters() if p.grad is not None})
    assert len(gradients[0]) >= 6
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@each_pair(
    name=LAYERS,
    dtype=[torch.bfloat16, torch.float16],
    graph=[plain_graph(), plain_graph(sparse=True), typed_graph()],
)
def test_half_precision_stays_close(name, dtype, graph):
    model = build_model(graph, name=name, hidden=16, dropout=0, residual=True, label_inputs=True, bases=2)
    (batch,) = Loader(graph, FullSampler(), hops=model.hops)
    with torch.autocast("cpu", dtype):
        half = model(batch)
    half.float().sum().backward()
    assert half.dtype == dtype
    torch.testing.assert_close(half.float(), model(batch), rtol=0.05, atol=0.1)


@pytest.mark.parametrize(("directed", "sums"), [(True, [0, 1, 10]), (False, [10, 101, 10])])
def test_messages_follow_the_direction(directed, sums):
    graph = load_graph({"edge_index": [[0, 1], [1, 2]], "x": [1.0, 10, 100]}, directed=directed)
    x = graph.target.features
    assert (aggregate(everything(graph).normalised("none"), x) - x.dense())[:, 0].tolist() == sums


@pytest.mark.parametrize("extra", [[], [(0, 0)], [(1, 0)]])
def test_gcn_takes_degrees_from_the_whole_graph(extra):
    pairs = np.array([(0, 1), (1, 2), (1, 3), (1, 4), *extra]).T
    graph = load_graph({"edge_index": pairs, "x": [1.0, 2, 3, 4, 5], "y": [0, 1, 0, 1, 0]})
    model = build_model(graph, name="gcn", layers=1)
    torch.nn.init.ones_(model.stages[0].layer.weight)
    (batch,) = Loader(graph, "full", [0], hops=1)
    assert model(batch)[0, 0].item() == pytest.approx(1.132456, abs=1e-6)
    assert chunked_pass(model, graph, [0])[0, 0].item() == pytest.approx(1.132456, abs=1e-6)


def test_a_pair_joined_twice_counts_once_for_a_plain_layer():
    edges = [Edges([1, 2], [0, 0], name="a"), Edges([1], [0], name="b")]
    graph = build_graph(RawGraph([Nodes(3, [0.0, 10, 30])], edges), directed=True)
    assert aggregate(everything(graph).mean, graph.target.features)[0].item() == 20


def test_batch_norm_equals_torchs():
    ours, theirs = Activation(5, "batch", 0.0), torch.nn.BatchNorm1d(5)
    for training in (True, True, False):
        x = (3 * torch.randn(20, 5) + 1).requires_grad_()
        outs = ours.train(training)(x), theirs.train(training)(x).relu()
        torch.testing.assert_close(*outs)
        torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in outs))


@pytest.mark.parametrize("key", ["dropout", "input_dropout", "attention_dropout"])
@pytest.mark.parametrize("graph", [plain_graph(), plain_graph(sparse=True), typed_graph()], ids=str)
def test_each_dropout_acts_in_training_only(key, graph):
    model = build_model(graph, name="gat", hidden=8, **({"dropout": 0} | {key: 0.5}))
    (batch,) = Loader(graph, FullSampler())
    assert not torch.equal(model(batch), model(batch))
    assert torch.equal(model.eval()(batch), model(batch))


def test_embeddings_get_gradients_only_in_the_rows_of_the_batch():
    graph = typed_graph()
    model = build_model(graph, hidden=8, layers=1)
    (batch,) = Loader(graph, "full", [0, 1], hops=1)
    model(batch).sum().backward()
    authors = batch.input_nodes[graph.types_of(batch.input_nodes) == 1] - graph.target.count
    assert 0 < len(authors) < graph.node_types[1].count
    assert model.encoder.types[1].embedding.weight.grad.coalesce().indices()[0].tolist() == sorted(authors)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "gnc"}, "Did you mean 'gcn'"),
        ({"hiden": 3}, "Did you mean 'model.hidden'"),
        ({"name": "gat", "hidden": 10}, "model.heads=4 must divide model.hidden=10"),
        ({"dropout": 1}, "model.dropout=1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        build_model(plain_graph(), **options)


def test_the_target_type_may_go_without_embeddings_while_others_start_large():
    graph = typed_graph()
    graph = replace(graph, node_types=(replace(graph.target, features=None), *graph.node_types[1:]))
    papers, authors, _ = build_model(graph, embeddings="non_target").encoder.types
    assert papers.embedding is None
    assert authors.embedding.weight.std().item() == pytest.approx(0.5, rel=0.05)
    assert build_model(graph).encoder.types[0].embedding.weight.std().item() == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize(
    ("labels", "message"),
    [(lambda y: np.maximum(y, 1), "the classes"), (lambda y: np.tri(3, dtype=int)[y], "several labels")],
    ids=["one class missing", "multi-label"],
)
def test_a_graph_that_numbers_its_classes_otherwise_is_refused(labels, message):
    arrays = plain_arrays()
    model = build_model(load_graph(arrays))
    with pytest.raises(InputError, match=message):
        chunked_pass(model, load_graph(arrays | {"y": labels(arrays["y"])}))
    for fitting in (plain_graph(seed=1, directed=False), plain_graph(classes=2), plain_graph(classes=4)):
        model.check_fits(fitting)


@pytest.mark.parametrize(
    ("key", "value", "reader"),
    [
        ("heads", 8, "gat"),
        ("attention_dropout", 0.5, "rgat"),
        ("adjacency", "none", "gcn"),
        ("bases", 2, "rgcn"),
    ],
)
def test_a_key_that_the_layer_does_not_read_draws_a_warning(key, value, reader, caplog):
    build_model(plain_graph(), name=reader, **{key: value})
    assert not caplog.text
    build_model(plain_graph(), name="sage", **{key: value})
    assert f"model.{key} has no effect with model.name=sage" in caplog.text
