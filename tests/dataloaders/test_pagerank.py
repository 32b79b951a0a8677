"""PageRank, and the samplers that choose nodes by it."""

import numpy as np
import pytest
import scipy.sparse

from gtrain.dataloaders import Loader
from gtrain.dataloaders import pagerank as module
from gtrain.dataloaders.merging import merge_closest
from gtrain.dataloaders.pagerank import pagerank
from gtrain.kernels.sparse import SparseMatrix
from tests.dataloaders.variants import draws, graph_of
from tests.graphs import dense_relations, plain_graph, typed_graph

GRAPHS = {
    "undirected": lambda: plain_graph(directed=False),
    "directed": lambda: plain_graph(weighted=True),
    "typed": typed_graph,
}
each_graph = pytest.mark.parametrize("make", GRAPHS.values(), ids=list(GRAPHS))


def solved(graph, restart=0.25):
    """Return a row a start node. A pair counts once, however many relations join it."""
    weights = dense_relations(graph).numpy().max(axis=0)
    walk = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-30)
    return restart * np.linalg.inv(np.eye(len(walk)) - (1 - restart) * walk)


def of_all(graph, top, eps=1e-9):
    return pagerank(graph, np.arange(graph.num_nodes, dtype=np.int32), top, 0.25, eps)


def test_one_edge_and_an_isolated_node():
    scores = pagerank(graph_of([(0, 1)], 3), np.array([0, 2], np.int32), 2, 0.5, 1e-7)
    assert scores.to_scipy().toarray()[0] == pytest.approx([2 / 3, 1 / 3, 0], abs=1e-5)
    assert scores.indices[scores.indptr[1] :].tolist() == [2]


@each_graph
def test_scores_equal_the_solved_system(make, monkeypatch):
    monkeypatch.setattr(module, "_STARTS_A_JOB", 7)
    monkeypatch.setattr("torch.get_num_threads", lambda: 3)
    graph = make()
    np.testing.assert_allclose(of_all(graph, 99).to_scipy().toarray(), solved(graph), atol=1e-5)


@pytest.mark.parametrize("eps", [1e-2, 1e-3, 1e-4])
def test_the_error_is_below_the_tolerance_times_the_degree(eps):
    graph = plain_graph(directed=False)
    error = solved(graph) - of_all(graph, 99, eps).to_scipy().toarray()
    connected = np.diff(graph.indptr) > 0
    assert error.min() > -1e-6 and (error <= eps * np.diff(graph.indptr))[:, connected].all()


@each_graph
def test_the_top_nodes_are_the_highest(make):
    graph = make()
    scores = of_all(graph, 4)
    for node, exact in enumerate(solved(graph)):
        own, *others = scores.indices[scores.indptr[node] : scores.indptr[node + 1]]
        best = np.sort(np.delete(exact, node))[::-1][:4]
        assert own == node and sorted(exact[others], reverse=True) == pytest.approx(
            best[best > 1e-9], abs=1e-5
        )


def members(scores, nodes):
    return set(scores.take(np.asarray(nodes, np.int32)).indices)


@pytest.mark.parametrize("name", ["ibmb_node", "ibmb_random"])
def test_a_batch_is_its_output_nodes_and_their_top_nodes(name):
    graph = plain_graph(directed=False)
    scores = of_all(graph, 3)
    for batch in draws(graph, {"name": name, "batch_size": 7, "top": 3, "eps": 1e-9}, 1, hops=4):
        assert len(batch.output_nodes) <= 7 and set(batch.input_nodes) == members(scores, batch.output_nodes)


def test_a_part_is_widened_by_its_joint_pagerank():
    graph = plain_graph(directed=False, nodes=120, edges=300)
    exact, sampler = solved(graph), {"name": "ibmb_batch", "parts": 4, "auxiliary": 0.5, "eps": 1e-9}
    for batch in draws(graph, sampler, 1, hops=6):
        joint, added = exact[batch.output_nodes].sum(axis=0), batch.input_nodes[len(batch.output_nodes) :]
        assert 13 <= len(added) <= 17
        assert joint[added].min() >= np.delete(joint, batch.input_nodes).max() - 1e-5


@pytest.mark.parametrize(("redraw", "groupings"), [(False, 1), (True, 3)])
def test_random_output_sets_are_fixed_or_redrawn(redraw, groupings):
    loader = Loader(plain_graph(), {"name": "ibmb_random", "batch_size": 6, "redraw": redraw})
    assert len({frozenset(frozenset(b.output_nodes) for b in loader) for _ in range(3)}) == groupings


def test_the_closest_output_nodes_merge_first():
    dense = np.eye(6)
    for a, b, closeness in [(0, 3, 0.9), (1, 4, 0.8), (0, 1, 0.7), (5, 3, 0.6), (2, 0, 0.5), (2, 4, 0.1)]:
        dense[a, b] = closeness
    batches = merge_closest(np.arange(6), SparseMatrix.from_scipy(scipy.sparse.csr_array(dense)), 3, None)
    assert sorted(batch.tolist() for batch in batches) == [[0, 3, 5], [1, 2, 4]]


@pytest.mark.parametrize("seed", range(3))
def test_closeness_is_the_sum_of_both_scores(seed):
    rng, outputs = np.random.default_rng(seed), np.arange(0, 40, 2)
    dense = np.zeros((20, 40))
    dense[:, outputs] = rng.random((20, 20)) + np.eye(20)
    both, free, pairs = np.triu(dense[:, outputs] + dense[:, outputs].T, 1), set(range(20)), []
    for a, b in zip(*np.unravel_index(np.argsort(-both, axis=None), both.shape), strict=True):
        if a < b and {a, b} <= free:
            free -= {a, b}
            pairs.append([a, b])
    batches = merge_closest(outputs, SparseMatrix.from_scipy(scipy.sparse.csr_array(dense)), 2, None)
    assert sorted(batch.tolist() for batch in batches) == sorted(pairs)


@pytest.mark.parametrize(("most_outputs", "most_nodes"), [(20, None), (None, 60), (15, 50)])
def test_merged_batches_fill_their_caps_and_keep_to_them(most_outputs, most_nodes):
    graph = plain_graph(directed=False, nodes=300, edges=500)
    scores = of_all(graph, 4)
    batches = merge_closest(np.arange(300), scores, most_outputs, most_nodes)
    assert sorted(np.concatenate(batches)) == list(range(300))
    full = [
        max(len(b) / (most_outputs or 999), len(members(scores, b)) / (most_nodes or 999)) for b in batches
    ]
    assert max(full) <= 1 and np.mean(full) > 0.75


def test_close_output_nodes_share_more_inputs_than_random_ones():
    graph = graph_of([(node, node + 1) for node in range(299)], 300)

    def inputs(name):
        return sum(len(b.input_nodes) for b in Loader(graph, {"name": name, "batch_size": 20, "top": 4}))

    assert 2 * inputs("ibmb_node") < inputs("ibmb_random")
