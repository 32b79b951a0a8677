"""The samplers that draw edges hop by hop: neighbor, labor and ladies."""

from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

from gtrain.dataloaders.ladies import inverse_chances
from gtrain.graph.build.raw import Edges, Nodes, RawGraph, build_graph
from tests.dataloaders.variants import draws, graph_of, pairs_of
from tests.graphs import dense_relations, plain_graph, typed_graph

both = pytest.mark.parametrize("name", ["neighbor", "labor"])
FORK = [(0, 1), (1, 2), (1, 3), (1, 4)]


def product(matrix, block):
    return matrix.to_scipy() @ (block.nodes + 1.0)


@both
def test_fanouts_count_from_the_output_nodes_outward(name):
    graph = plain_graph(edges=600)
    for batch in draws(graph, {"name": name, "fanouts": [5, 0, 2], "batch_size": 8}, 1, hops=3):
        for block, fanout in zip(batch.blocks, [2, 0, 5], strict=True):
            degrees = np.diff(graph.indptr)[block.destinations]
            assert np.array_equal(np.diff(block.indptr), np.minimum(degrees, fanout))


@both
def test_every_set_of_neighbours_is_equally_likely(name):
    graph = graph_of([(leaf, 0) for leaf in range(1, 7)], 7, train=[0])
    sets = Counter(frozenset(b.input_nodes) for b in draws(graph, {"name": name, "fanouts": [3]}, 1500))
    assert len(sets) == 20 and chisquare(list(sets.values())).pvalue > 0.01


@pytest.mark.parametrize("edges", [FORK, [*FORK, (0, 0)], [*FORK, (1, 0)]])
@pytest.mark.parametrize("name", ["neighbor", "labor", "ladies", "full", "ibmb_node", "shadow"])
def test_gcn_uses_the_degrees_of_the_whole_graph(name, edges):
    ((block,),) = (batch.blocks for batch in draws(graph_of(edges, 5, train=[0]), name, 1))
    assert product(block.normalised("symmetric"), block) == pytest.approx([1.132456])


@both
def test_sampled_aggregates_average_to_the_exact_ones(name):
    batches = draws(graph_of(FORK, 5, train=[1]), {"name": name, "fanouts": [2]}, 100)
    blocks = {frozenset(batch.input_nodes): batch.blocks[0] for batch in batches}.values()
    assert len(blocks) == 6  # equally likely, so that their mean is the expectation
    assert np.mean([product(b.mean, b) for b in blocks]) == pytest.approx(13 / 4)
    gcn = np.mean([product(b.normalised("symmetric"), b) for b in blocks])
    assert gcn == pytest.approx(2 / 5 + 13 / np.sqrt(10))


def shared_sources():
    """Nodes 0 to 9 each hear all of 10 to 59 by `common`, and node 60 by `rare`."""
    dst, src = np.divmod(np.arange(500), 50)
    edges = [
        Edges(src + 10, dst, None, "common", "n", "n"),
        Edges(np.full(10, 60), np.arange(10), None, "rare", "n", "n"),
    ]
    splits = {"train": np.arange(10), "val": np.arange(10, 20), "test": np.arange(20, 30)}
    raw = RawGraph([Nodes(61, name="n")], edges, np.arange(61) % 2, splits, target="n")
    return build_graph(raw, directed=False)


@both
@pytest.mark.parametrize(
    ("options", "common"), [({"per_relation": True}, 2), ({"relation_fanouts": {"common": [5]}}, 5)]
)
def test_a_common_relation_does_not_starve_a_rare_one(name, options, common):
    graph = shared_sources()
    names = np.array([relation.name for relation in graph.relations])
    (batch,) = draws(graph, {"name": name, "fanouts": [2], **options}, 1)
    (block,) = batch.blocks
    assert Counter(names[block.relations]) == {"common": 10 * common, "rare": 10}
    # The rare neighbour still weighs as one of 51.
    assert block.mean.values[names[block.relations] == "rare"] == pytest.approx([1 / 51] * 10)


def test_per_relation_draws_average_to_the_weighted_sum():
    graph = typed_graph(weighted=True)
    total = np.zeros((graph.num_nodes, graph.num_nodes))
    for batch in draws(graph, {"name": "neighbor", "fanouts": [2], "per_relation": True}, 400):
        (block,) = batch.blocks
        np.add.at(total, tuple(block.nodes[block.edge_index()[::-1]]), block.estimates(graph.edge_weights))
    train = graph.splits["train"]
    np.testing.assert_allclose(total[train] / 400, dense_relations(graph).sum(0)[train], rtol=0.35)


@pytest.mark.parametrize("per_relation", [False, True])
def test_labor_makes_destinations_agree_on_their_sources(per_relation):
    def sources(name):
        (batch,) = draws(shared_sources(), {"name": name, "fanouts": [5], "per_relation": per_relation}, 1)
        return len(batch.input_nodes) - 10

    assert sources("labor") == 5 + per_relation and sources("neighbor") > 20


def test_ladies_adds_a_fixed_number_of_nodes_with_all_their_edges():
    graph = plain_graph(edges=400)
    dense = dense_relations(graph)[0].numpy()
    for batch in draws(graph, {"name": "ladies", "batch_size": 10, "layer_size": 4}, 2, hops=2):
        for block in batch.blocks:
            assert block.num_sources == block.num_destinations + 4
            assert set(pairs_of(block)) == {
                (s, d) for s in block.nodes for d in block.destinations if dense[d, s]
            }


def test_ladies_prefers_nodes_by_their_squared_column_norm():
    graph = plain_graph(edges=300, directed=False)
    outputs, looped = np.arange(6), np.maximum(dense_relations(graph)[0].numpy(), np.eye(60))
    laplacian = looped / np.sqrt(np.outer(looped.sum(1), looped.sum(1)))
    importance = (laplacian[outputs, 6:] ** 2).sum(axis=0)
    batches = draws(graph, {"name": "ladies", "layer_size": 2}, 1500, outputs)
    counts = np.bincount(np.concatenate([batch.input_nodes for batch in batches]), minlength=60)[6:]
    assert not counts[importance == 0].any()
    np.testing.assert_allclose(counts / counts.sum(), importance / importance.sum(), atol=0.015)


def test_importance_weights_are_unbiased():
    rng, importance = np.random.default_rng(0), np.array([1, 1, 2, 3, 5, 40.0])
    weights = np.stack([inverse_chances(importance, 4, rng) for _ in range(5000)])
    assert ((weights > 0).sum(axis=1) == 4).all()
    np.testing.assert_allclose(weights.mean(axis=0), 1, atol=0.06)
