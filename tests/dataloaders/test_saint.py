import numpy as np
import pytest

from gtrain import load_graph
from gtrain.dataloaders import Loader
from gtrain.graph.relation_groups import relation_groups
from tests.dataloaders.variants import draws, graph_of, pairs_of
from tests.graphs import dense_relations, plain_graph, typed_graph

STAR = [(0, leaf) for leaf in range(1, 5)]
METHODS = [
    {"method": "walk", "batch_size": 2, "walk_length": 2},
    {"method": "node", "batch_size": 3},
    {"method": "edge", "batch_size": 2},
]
each_method = pytest.mark.parametrize("options", METHODS, ids=lambda options: options["method"])


@each_method
@pytest.mark.parametrize("steps", [2, 50])
def test_the_weighted_loss_is_unbiased(options, steps):
    batches = list(draws(graph_of(STAR, 5), {"name": "saint", "steps": steps, **options}, 1500 // steps))
    sums = np.array([batch.loss_weights @ (batch.output_nodes + 1.0) for batch in batches])
    assert len(batches) == 1500
    assert np.mean(sums / [batch.loss_count for batch in batches]) == pytest.approx(3.0, rel=0.03)  # in steps
    assert sums.sum() / sum(len(b.output_nodes) for b in batches) == pytest.approx(3.0, rel=0.03)  # as logged


@each_method
def test_the_weighted_sum_of_neighbours_is_unbiased(options):
    graph = graph_of([*STAR, (1, 2), (4, 5)], 6)
    totals, counts = np.zeros(6), np.zeros(6)
    for batch in draws(graph, {"name": "saint", "steps": 2000, **options}, 1):
        (block,) = batch.blocks
        sources, destinations = block.nodes[block.edge_index()]
        np.add.at(totals, destinations, block.estimates(None) * (sources + 1))
        counts[block.destinations] += 1
    np.testing.assert_allclose(
        totals / counts, dense_relations(graph)[0].numpy() @ np.arange(1, 7), rtol=0.15
    )


def test_a_node_that_pre_sampling_missed_has_a_finite_weight():
    sampler = {"name": "saint", "method": "node", "batch_size": 5, "coverage": 1, "steps": 400}
    weights = {}
    for batch in draws(plain_graph(), sampler, 1):
        weights |= zip(batch.output_nodes, batch.loss_weights, strict=True)
        assert np.isfinite(batch.blocks[0].scale).all()
    # 60 uneven draws cannot meet all 30 training nodes, and 2,000 do.
    assert len(weights) == 30 and all(0 < weight < 10 for weight in weights.values())


def shares(things, among):
    return np.array([things.count(thing) for thing in among]) / len(things)


def test_edges_are_drawn_by_the_inverse_degrees_of_their_ends():
    edges = [*STAR, (1, 2), (4, 5)]
    degrees = np.bincount(np.ravel(edges))
    sampler = {"name": "saint", "method": "edge", "batch_size": 1, "steps": 2000, "normalize": "none"}
    drawn = [tuple(sorted(batch.input_nodes)) for batch in draws(graph_of(edges, 6), sampler, 1)]
    chances = (1 / degrees[np.array(edges)]).sum(axis=1)
    np.testing.assert_allclose(shares(drawn, edges), chances / chances.sum(), atol=0.025)


def test_nodes_are_drawn_by_their_squared_column_norm():
    graph = graph_of([*STAR, (1, 2), (4, 5)], 7)
    looped = dense_relations(graph)[0].numpy() + np.eye(7)
    chances = ((looped / looped.sum(axis=1, keepdims=True)) ** 2).sum(axis=0)
    sampler = {"name": "saint", "method": "node", "batch_size": 1, "steps": 2000, "normalize": "none"}
    drawn = [batch.output_nodes[0] for batch in draws(graph, sampler, 1)]
    np.testing.assert_allclose(shares(drawn, range(7)), chances / chances.sum(), atol=0.025)


def test_a_walk_runs_towards_the_sources_of_messages():
    graph = graph_of([(node, node + 1) for node in range(9)], 10, train=[6], directed=True)
    sampler = {"name": "saint", "start": "outputs", "batch_size": 1, "walk_length": 2}
    (batch,) = Loader(graph, sampler, hops=3)
    assert sorted(pairs_of(batch.blocks[0])) == [(4, 5), (5, 6)]


def test_walks_that_start_at_targets_find_more_of_them():
    graph = typed_graph()

    def outputs(start):
        sampler = {"name": "saint", "start": start, "batch_size": 4, "walk_length": 1, "steps": 300}
        return sum(len(batch.output_nodes) for batch in draws(graph, sampler | {"normalize": "none"}, 1))

    assert outputs("all") < outputs("targets") < outputs("outputs")


@pytest.mark.parametrize("normalize", ["both", "loss", "aggregation", "none"])
def test_each_correction_can_be_left_out(normalize):
    batch = next(iter(Loader(plain_graph(), {"name": "saint", "normalize": normalize})))
    assert (batch.loss_weights is not None) == (normalize in ("both", "loss"))
    assert (batch.blocks[0].scale is not None) == (normalize in ("both", "aggregation"))


def averaged(graph, options, aggregates):
    """Return each node's mean of `aggregates(block)` over the batches that output it, and their number."""
    totals, counts = np.zeros(graph.num_nodes), np.zeros(graph.num_nodes)
    for batch in draws(graph, {"name": "saint", **options}, 1):
        (block,) = batch.blocks
        totals[block.destinations] += aggregates(block)
        counts[block.destinations] += 1
    return totals / np.maximum(counts, 1), counts


@each_method
@pytest.mark.parametrize("weighted", [False, True])
def test_the_mean_of_neighbours_is_unbiased(options, weighted):
    weights = {"edge_weight": np.arange(1.0, 7)} if weighted else {}
    graph = graph_of([*STAR, (1, 2), (4, 5)], 6, **weights)
    found, _ = averaged(graph, options | {"steps": 2000}, lambda b: b.mean.to_scipy() @ (b.nodes + 1.0))
    dense = dense_relations(graph)[0].numpy()
    np.testing.assert_allclose(found, dense @ np.arange(1, 7) / dense.sum(axis=1), rtol=0.15)


def test_the_mean_of_each_relation_is_unbiased():
    graph = typed_graph(weighted=True)

    def sums_of_means(block):
        groups = relation_groups(block, len(graph.relations))
        return (
            groups.sums.to_scipy() @ groups.means.to_scipy() @ np.ones(block.num_sources) - 1
        )  # its own row

    found, counts = averaged(graph, {"method": "node", "batch_size": 20, "steps": 1000}, sums_of_means)
    relations = (dense_relations(graph).sum(dim=2) > 0).sum(dim=0).numpy()
    assert found @ counts == pytest.approx(relations @ counts, rel=0.05)


@pytest.mark.parametrize("method", ["node", "edge", "walk"])
def test_the_mean_on_pubmed_is_unbiased(data, method):
    graph = load_graph(data / "pubmed", resplit=True)
    found, counts = averaged(graph, {"method": method, "steps": 600}, lambda b: b.mean.to_scipy().sum(axis=1))
    assert found @ counts / counts.sum() == pytest.approx(1, rel=0.05)
