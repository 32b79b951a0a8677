"""Partitions, and the samplers that are built on them."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gtrain import Trainer, load_graph
from gtrain.dataloaders import Loader
from gtrain.dataloaders.partition import both_ways, coarsened, partition
from gtrain.kernels.sparse import entry_rows
from gtrain.models import build_model
from tests.dataloaders.variants import draws, graph_of, pairs_of
from tests.graphs import dense_relations, plain_graph, typed_graph
from tests.training.fixtures import gradients_seen


@pytest.fixture(autouse=True, params=["METIS", "grown"])
def method(request, monkeypatch):
    if request.param == "METIS":
        pytest.importorskip("pymetis")
    else:
        monkeypatch.setitem(sys.modules, "pymetis", None)
    return request.param


def cliques(count, size):
    """Return cliques that a ring joins, with shuffled numbers, and each node's clique."""
    nodes = np.random.default_rng(0).permutation(count * size).reshape(count, size)
    edges = [(a, b) for clique in nodes for a in clique for b in clique if a < b]
    edges += zip(nodes[:, 0], np.roll(nodes[:, 1], 1), strict=True)
    return edges, np.argsort(nodes.ravel()) // size


def cut(graph, part):
    return np.mean(part[entry_rows(graph.indptr)] != part[graph.indices])


@pytest.mark.parametrize("parts", [1, 2, 6, 10])
@pytest.mark.parametrize("name", ["cluster", "ibmb_batch"])
def test_awkward_edges_in_any_number_of_parts(name, parts):
    edges = [(0, 1), (1, 2), (2, 2), (0, 1), (3, 4)]
    batches = list(Loader(graph_of(edges, 6, directed=True), {"name": name, "parts": parts}, hops=1))
    assert sorted(np.concatenate([batch.output_nodes for batch in batches])) == list(range(6))
    assert len(batches) == min(parts, 6) and all(len(batch.output_nodes) for batch in batches)
    for batch in batches:
        inside = {(s, d) for s, d in edges if s in batch.input_nodes and d in batch.output_nodes}
        assert sorted(pairs_of(batch.blocks[0])) == sorted(inside)


@pytest.mark.parametrize("sampler", [{"name": "cluster", "parts": 2}, {"name": "ibmb_batch", "parts": 2}])
def test_a_cluster_without_labels_takes_no_step(sampler):
    graph = graph_of([(0, 1), (1, 2), (2, 0), (3, 4), (4, 5), (5, 3)], 6, train=[0, 1, 2])
    model = build_model(graph, hidden=4)
    with gradients_seen(model) as steps:
        (row,) = Trainer(epoch_max=1, device="cpu").train(model, Loader(graph, sampler))
    assert np.isfinite(row["train_loss"]) and len(steps) == 1


@pytest.mark.parametrize("directed", [False, True])
def test_planted_parts_are_found(directed):
    edges, planted = cliques(8, 32)
    part = partition(graph_of(edges, 256, directed=directed), 8, np.ones(256, np.int32))
    assert len(set(zip(part, planted, strict=True))) == len(set(part)) == 8


@given(st.integers(0, 99), st.booleans(), st.integers(1, 70), st.sampled_from([1, 5, 1000]))
def test_any_graph_is_partitioned_in_silence(capfd, seed, directed, parts, heavy):
    graph = typed_graph(seed, directed)
    part = partition(graph, parts, np.where(np.arange(graph.num_nodes) % 3, 1, heavy).astype(np.int32))
    assert part.shape == (graph.num_nodes,) and part.min() >= 0 and part.max() < parts
    assert capfd.readouterr().out == ""


def test_groups_keep_their_strongest_links(monkeypatch):
    graph = plain_graph(directed=True, nodes=400, edges=6000)
    edges, weights = both_ways(graph), np.ones(400, np.int32)
    group, loads, links = coarsened(edges, weights, 4)
    counts = np.zeros(links.shape)
    np.add.at(counts, (group[entry_rows(graph.indptr)], group[graph.indices]), 1)
    counts = (counts + counts.T) * (1 - np.eye(len(loads)))
    assert np.array_equal(links.toarray(), counts) and np.array_equal(loads, np.bincount(group))
    monkeypatch.setattr("gtrain.dataloaders.partition._MOST_LINKS", 0)
    few = coarsened(edges, weights, 4)[2].toarray()
    assert np.count_nonzero(few) <= 16 * len(loads) < np.count_nonzero(counts) and (few == few.T).all()
    assert np.array_equal(np.sort(few)[:, -8:], np.sort(counts)[:, -8:])


@pytest.mark.parametrize(
    ("edges", "most_cut"),
    [([(n, n + 1) for n in range(3999)], 0.01), ([(n % 4, n) for n in range(4, 4000)], 0.3), ([(0, 1)], 0)],
    ids=["chain", "stars", "dust"],
)
def test_groups_are_few_where_propagation_leaves_many(monkeypatch, edges, most_cut):
    monkeypatch.setattr("gtrain.dataloaders.partition._MOST_GROUPS", 0)
    graph = graph_of(np.random.default_rng(0).permutation(4000)[np.array(edges)].tolist(), 4000)
    weights = np.ones(4000, np.int32)
    assert len(coarsened(both_ways(graph), weights, 4)[1]) <= 256
    part = partition(graph, 4, weights)
    assert cut(graph, part) <= most_cut and np.bincount(part).max() <= 1150


def test_the_cut_is_about_that_of_metis_alone(data, monkeypatch, method):
    graph = load_graph(data / "pubmed")
    part = partition(graph, 32, np.ones(graph.num_nodes, np.int32))
    monkeypatch.undo()
    pymetis = pytest.importorskip("pymetis")
    sparse = graph.keep_edges(graph.indices != entry_rows(graph.indptr))
    adjacency = pymetis.CSRAdjacency(sparse.indptr, sparse.indices.astype(np.int64))
    alone = cut(graph, np.array(pymetis.part_graph(32, adjacency).vertex_part))
    assert cut(graph, part) < {"METIS": 1.08, "grown": 1.15}[method] * alone
    assert np.bincount(part).max() <= 1.1 * graph.num_nodes / 32


def test_cluster_batches_are_whole_parts_with_the_edges_between_them():
    edges, planted = cliques(8, 12)
    graph, seen = graph_of(edges, 96), set()
    dense = dense_relations(graph)[0].numpy()
    for batch in draws(graph, {"name": "cluster", "parts": 8, "parts_per_batch": 2}, 5):
        nodes = batch.input_nodes
        assert len(nodes) == 24 and len(set(planted[nodes])) == 2
        assert set(pairs_of(batch.blocks[0])) == {(s, d) for s in nodes for d in nodes if dense[d, s]}
        seen.add(frozenset(planted[nodes]))
    assert len(seen) > 8, "parts are combined anew each epoch"


def test_weighting_output_nodes_evens_out_the_batches():
    graph = graph_of([(node, node + 1) for node in range(399)], 400, train=np.arange(100))

    def sizes(weight):
        sampler = {"name": "ibmb_batch", "parts": 4, "output_weight": weight}
        return [len(batch.output_nodes) for batch in Loader(graph, sampler)]

    assert max(sizes(1)) > 80 and max(sizes(100)) < 35


def test_a_hubs_row_is_searched_to_the_same_result():
    graph = plain_graph(nodes=400, edges=6000)
    dense = dense_relations(graph)[0].numpy()
    assert np.diff(graph.indptr).max() > 24 * 5
    for batch in draws(graph, {"name": "cluster", "parts": 130, "parts_per_batch": 1}, 1, np.arange(400)):
        nodes = batch.input_nodes
        assert set(pairs_of(batch.blocks[0])) == {(s, d) for s in nodes for d in nodes if dense[d, s]}


@pytest.mark.parametrize("name", ["cluster", "ibmb_batch"])
def test_the_cache_keeps_the_two_methods_apart(name, monkeypatch, tmp_path):
    def batches():
        return [sorted(batch.output_nodes) for batch in Loader(graph, {"name": name, "parts": 5})]

    graph = plain_graph(nodes=400, edges=2000)
    batches()
    monkeypatch.setitem(sys.modules, "pymetis", None)
    after_metis = batches()
    monkeypatch.setenv("GTRAIN_CACHE", str(tmp_path))
    assert after_metis == batches()
