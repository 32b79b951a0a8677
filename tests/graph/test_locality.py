import numpy as np
import torch

from gtrain import load_graph
from gtrain.graph import locality
from gtrain.graph.locality import community_order, order_if_it_pays, places_of
from tests.graphs import typed_graph

NODES, COMMUNITY = 40_000, 100


def planted(inside=0.8, shuffled=True):
    rng = np.random.default_rng(0)
    src = rng.integers(NODES, size=8 * NODES)
    near = src // COMMUNITY * COMMUNITY + (COMMUNITY * rng.random(len(src)) ** 2).astype(int)
    dst = np.where(rng.random(len(src)) < inside, near, rng.integers(NODES, size=len(src)))
    names = rng.permutation(NODES) if shuffled else np.arange(NODES)
    return load_graph({"edge_index": names[np.stack([src, dst])], "y": np.arange(NODES) % 2})


def test_hidden_communities_come_to_lie_together_on_any_number_of_threads(monkeypatch):
    graph = planted()
    places = places_of(order := community_order(graph))
    distances = np.abs(places[graph.indices] - np.repeat(places, np.diff(graph.indptr)))
    assert np.mean(distances < 3 * COMMUNITY) > 0.6  # 0.015 as numbered, and 0.8 at best
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr("gtrain.kernels.cpu.threads._WORK_PER_PART", 1000)
    assert np.array_equal(community_order(graph), order)


def test_every_node_is_in_the_order_once():
    typed = typed_graph(directed=True)
    for graph in (typed, typed.keep_edges(np.zeros(typed.num_edges, bool))):
        assert sorted(community_order(graph)) == list(range(graph.num_nodes))


def test_it_is_used_for_much_work_on_large_tables_and_found_once(monkeypatch):
    graph = planted()
    much = [(graph.num_edges, 256)]
    order = order_if_it_pays(graph, much)
    assert len(order) == NODES
    monkeypatch.delattr(locality, "community_order")
    assert order_if_it_pays(graph, much) is order
    assert order_if_it_pays(graph, [(graph.num_edges // 10, 256)]) is None
    assert order_if_it_pays(graph, [(100 * graph.num_edges, 16)]) is None


def test_it_is_dropped_where_it_brings_neighbours_no_closer():
    for graph in (planted(shuffled=False), planted(inside=0)):
        assert order_if_it_pays(graph, [(graph.num_edges, 256)]) is None
