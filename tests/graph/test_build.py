"""The rules for edges, splits and extraction."""

from collections import Counter

import networkx
import numpy as np
import pytest

from gtrain import InputError, load_graph
from gtrain.graph.build.extract import extract
from gtrain.graph.build.raw import Edges, Nodes, RawGraph, build_graph
from gtrain.graph.build.splits import SplitPlan, make_splits, split_by_time
from tests.readers.helpers import edges_of, features_of, node_names

LABELS = np.array([0] * 100 + [1] * 50 + [2] + [-1] * 9)


def test_repeats_merge_and_both_directions_count_once():
    arrays = {"edge_index": [[0, 0, 1], [1, 1, 0]]}
    assert set(edges_of(load_graph(arrays)).values()) == {1}
    weighted = arrays | {"edge_weight": [1, 2, 2.5]}
    assert edges_of(load_graph(weighted, directed=True)) == {("0", "edge", "1"): 3, ("1", "edge", "0"): 2.5}
    assert edges_of(load_graph(weighted)) == {("0", "edge", "1"): 3, ("1", "edge", "0"): 3}


def test_only_relations_without_an_inverse_get_a_reverse():
    given = {"both": ([0, 1], [1, 0]), "up": ([0], [2]), "down": ([2], [0]), "one way": ([1], [2])}
    graph = build_graph(RawGraph([Nodes(3)], [Edges(*ends, name=name) for name, ends in given.items()]))
    assert [relation.name for relation in graph.relations if relation.reverse] == ["one way"]
    assert [relation.inverse for relation in graph.relations[:4]] == ["both", "down", "up", None]


def test_rows_list_their_edges_by_relation_and_source(monkeypatch):
    monkeypatch.setattr("gtrain.memory.chunks.AT_ONCE", 3)
    src, dst, kinds = np.random.default_rng(0).integers(6, size=(3, 150))
    arrays = {"edge_index": [src, dst], "edge_type": kinds, "edge_weight": np.ones(150)}
    expected = sorted(Counter(zip(dst, kinds, src, strict=True)).items())
    assert list(edges_of(load_graph(arrays, directed=True)).items()) == [
        ((str(s), str(kind), str(d)), times) for (d, kind, s), times in expected
    ]


def sizes(splits):
    return {name: np.bincount(LABELS[nodes], minlength=3).tolist() for name, nodes in splits.items()}


def test_a_drawn_split_is_stratified_and_seeded():
    splits = make_splits({}, LABELS, SplitPlan())
    assert sizes(splits) == {"train": [60, 30, 1], "val": [20, 10, 0], "test": [20, 10, 0]}
    assert sorted(np.concatenate(list(splits.values()))) == list(range(151))
    assert splits["test"].tolist() == make_splits({}, LABELS, SplitPlan())["test"].tolist()
    assert splits["test"].tolist() != make_splits({}, LABELS, SplitPlan(seed=1))["test"].tolist()


def test_a_fraction_thins_only_the_training_nodes():
    whole, part = (make_splits({}, LABELS, SplitPlan(train_fraction=share)) for share in (1, 0.1))
    assert sizes(part)["train"] == [6, 3, 1]
    assert set(part["train"]) < set(whole["train"]) and part["val"].tolist() == whole["val"].tolist()


def test_validation_nodes_are_carved_from_the_training_nodes():
    splits = make_splits({"train": range(50, 125), "test": range(140, 160)}, LABELS, SplitPlan())
    assert sizes(splits) == {"train": [40, 20, 0], "val": [10, 5, 0], "test": [0, 10, 1]}
    assert sorted([*splits["train"], *splits["val"]]) == list(range(50, 125))


def test_nodes_of_one_time_stay_together():
    times = np.random.default_rng(0).integers(2000, 2006, len(LABELS))
    train, val, test = (times[nodes] for nodes in split_by_time(times, LABELS, SplitPlan()).values())
    assert train.max() < val.min() <= val.max() < test.min() and len(train) + len(val) + len(test) == 151
    with pytest.raises(InputError, match="too few different times"):
        split_by_time(times % 2, LABELS, SplitPlan())


@pytest.mark.parametrize("hops", [1, 2, 3])
@pytest.mark.parametrize("both_ways", [False, True])
def test_extraction_keeps_what_networkx_reaches(hops, both_ways):
    inner = np.random.default_rng(1).integers(40, size=(2, 45))
    nodes = [Nodes(2, name="t"), Nodes(40, np.arange(40), name="o")]
    edges = [Edges([0, 1], [3, 4], None, "a", "t", "o"), Edges(*inner, None, "b", "o", "o")]
    graph = build_graph(extract(RawGraph(nodes, edges, target="t"), hops, both_ways=both_ways))
    reference = (networkx.Graph if both_ways else networkx.DiGraph)(inner.T.tolist())
    reference.add_nodes_from([3, 4])
    expected = sorted(networkx.multi_source_dijkstra_path_length(reference, {3, 4}, cutoff=hops - 1))
    assert node_names(graph)[2:] == [("o", str(node)) for node in expected]
    assert features_of(graph, 1)[:, 0].tolist() == expected
