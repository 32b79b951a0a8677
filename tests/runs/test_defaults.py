"""The rules that choose defaults, and what they reach on made-up graphs of each hard kind."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

import gtrain
from gtrain import load_graph
from gtrain.cli.common import split_arguments
from gtrain.dataloaders import Loader
from gtrain.graph.build.raw import Edges, Nodes, RawGraph, build_graph
from gtrain.runs.defaults import choices, resolve
from gtrain.runs.recipes import find_recipe, recipe_names
from gtrain.runs.rules import Traits
from tests.graphs import typed_graph
from tests.runs.test_train import weights


def explain(given, graph):
    return [str(rule) for rule in choices(given, graph)]


def planted(nodes=900, shares=(1, 1, 1), alike=0.9, signal=1.0, train=None, features=True, degree=4):
    """An edge stays in its class with the chance `alike`, and else goes to the next class."""
    rng, classes = np.random.default_rng(0), len(shares)
    y = rng.choice(classes, nodes, p=np.divide(shares, sum(shares)))
    src = np.arange(nodes).repeat(degree)
    wanted = np.where(rng.random(len(src)) < alike, y[src], (y[src] + 1) % classes)
    counts, by_class = np.bincount(y), np.argsort(y)
    dst = by_class[(np.cumsum(counts) - counts)[wanted] + rng.integers(counts[wanted])]
    x = rng.normal(size=(nodes, 8)).astype(np.float32) + np.float32(signal) * np.eye(8, dtype=np.float32)[y]
    parts = np.split(np.arange(nodes), [train or nodes // 2, nodes * 3 // 4])
    splits = {f"{name}_idx": part for name, part in zip(("train", "val", "test"), parts, strict=True)}
    return load_graph({"edge_index": np.stack([src, dst]), "x": x if features else None, "y": y} | splits)


def two_relations(nodes=900):
    """A node's class says which of its two neighbours has the larger feature: only the relations tell."""
    rng = np.random.default_rng(0)
    x, (first, second) = rng.normal(size=(nodes, 1)).astype(np.float32), rng.integers(nodes, size=(2, nodes))
    edges = [Edges(src, np.arange(nodes), None, name) for name, src in {"a": first, "b": second}.items()]
    parts = np.split(np.arange(nodes), [nodes // 2, nodes * 3 // 4])
    splits = dict(zip(("train", "val", "test"), parts, strict=True))
    y = (x[first] > x[second]).ravel().astype(int)
    return build_graph(RawGraph([Nodes(nodes, x)], edges, y, splits), directed=True)


LARGE = planted(nodes=60_000, degree=1)
# A graph, and the least balanced accuracy of the network alone. Each is above what adapt=false reaches.
HARD = {
    "few labels": (planted(train=15), 0.9),
    "few labels and no features": (planted(train=30, features=False, alike=0.95), 0.9),
    "heterophily": (planted(alike=0.0, shares=(1,) * 5), 0.93),
    "imbalance": (planted(nodes=2000, shares=(97, 3), alike=0.99, signal=1.5), 0.87),
    "a handful of rare nodes": (planted(shares=(40, 1)), 0.65),
    "mild imbalance": (planted(shares=(4, 1), signal=0.7, alike=0.7), 0.66),
    "two relations": (two_relations(), 0.9),
}


@pytest.mark.parametrize(("graph", "least"), HARD.values(), ids=HARD)
def test_defaults_hold_on_a_hard_graph(graph, least, tmp_path):
    run = gtrain.train(graph, out=tmp_path, train={"epoch_max": 80})
    assert run.metrics["network"]["test"]["balanced_accuracy"] >= least
    assert run.metrics["test"]["balanced_accuracy"] >= least
    assert (tmp_path / "defaults.txt").read_text().splitlines() == explain({"train.epoch_max": 80}, graph)


def test_cora_scores_80_percent_with_no_settings(data, tmp_path):
    assert gtrain.train(data / "cora", out=tmp_path).metrics["test"]["accuracy"] >= 0.8


def test_featureless_nodes_are_told_by_their_neighbours_labels_with_no_weights_of_their_own(tmp_path):
    graph = planted(nodes=2000, features=False)
    run = gtrain.train(graph, out=tmp_path, train={"epoch_max": 30})
    assert run.metrics["network"]["test"]["accuracy"] >= 0.9
    assert all(graph.num_nodes not in weight.shape for weight in weights(run).values())


def test_few_labels_with_unlike_neighbours_are_not_averaged_away(tmp_path):
    graph, short = planted(train=15, alike=0, signal=2), {"epoch_max": 80}
    chosen = gtrain.train(graph, out=tmp_path / "chosen", train=short)
    averaging = gtrain.train(graph, out=tmp_path / "gcn", train=short, model="gcn")
    assert chosen.metrics["test"]["accuracy"] >= max(0.85, averaging.metrics["test"]["accuracy"] + 0.05)


@pytest.mark.parametrize("seed", range(3))  # on one graph, another score may choose the same epoch
def test_with_several_labels_a_node_the_epoch_of_the_best_micro_f1_is_kept(seed, tmp_path):
    run = gtrain.train(typed_graph(seed, multi_label=True), out=tmp_path, train={"epoch_max": 30})
    best = max(row["val_micro_f1"] for row in run.history)
    assert run.metrics["network"]["val"]["micro_f1"] == pytest.approx(best)


def first_epoch(graph):
    """Return how many nodes each batch reads, with no settings."""
    config = resolve({}, graph)
    return [len(batch.input_nodes) for batch in Loader(graph, config.sampler, hops=config.model.layers)]


def test_an_epoch_costs_what_the_graph_and_its_labels_need():
    assert len(first_epoch(planted())) == 1
    sizes = first_epoch(LARGE)
    assert max(sizes) < LARGE.num_nodes / 8 and sum(sizes) <= LARGE.num_nodes
    assert sum(first_epoch(planted(nodes=60_000, degree=1, train=500))) < LARGE.num_nodes / 8


def test_what_the_user_sets_wins_and_is_not_explained():
    graph, given = planted(alike=0), {"sampler.fanouts": [3, 3, 3], "train.lr": 0.5, "model.norm": "none"}
    config = resolve(given, graph)
    assert (config.as_table()["sampler"]["name"], config.model.layers) == ("neighbor", 3)
    assert (config.train.lr, config.model.norm) == (0.5, "none")
    assert not any(f"{key}=" in line for line in explain(given, graph) for key in given)


def test_the_number_of_epochs_leaves_room_for_what_the_user_asks():
    def schedule(**given):
        return resolve({"train": given}, LARGE).train

    assert schedule().epoch_max < 50  # or the rest would hold of itself
    assert schedule(epoch_min=90).epoch_max >= 90
    patient = schedule(patience=50)
    assert schedule().lr_patience < patient.lr_patience < 50 < patient.epoch_max / 2
    assert schedule(max_minutes=60).epoch_max >= 60 * 60  # even at a second an epoch


@pytest.mark.parametrize("given", [{"train.micro_batch": 32}, {"sampler.batch_size": 20_000}])
def test_fewer_steps_an_epoch_get_more_epochs_and_patience(given):
    usual, longer = resolve({}, LARGE).train, resolve(given, LARGE).train
    assert longer.epoch_max >= 8 * usual.epoch_max and longer.patience >= 8 * usual.patience


@pytest.mark.parametrize(
    ("given", "score"),
    [({"monitor_mode": "max"}, "accuracy"), ({"class_weights": "balanced"}, "balanced_accuracy")],
)
def test_the_kept_epoch_is_the_best_by_what_the_users_setting_means(given, score, tmp_path):
    run = gtrain.train(HARD["mild imbalance"][0], out=tmp_path, train={"epoch_max": 20, **given})
    best = max(row[f"val_{score}"] for row in run.history)
    assert run.metrics["network"]["val"][score] == pytest.approx(best)


def test_a_loss_of_the_users_own_gets_no_class_weights():
    assert resolve({"train.loss": "torch:mul"}, planted(shares=(40, 1))).train.class_weights is None


def test_a_model_that_reads_no_edges_answers_alike_whatever_they_are(tmp_path):
    graphs = planted(), planted(alike=0.3)  # the same nodes
    runs = [
        gtrain.train(graph, out=tmp_path / str(i), model="mlp", train={"epoch_max": 10})
        for i, graph in enumerate(graphs)
    ]
    assert runs[0].metrics["test"] == runs[1].metrics["test"]


def test_a_printed_rule_can_be_pasted_as_settings():
    graph = planted(shares=(40, 1))
    words = [word for line in explain({}, graph) for word in shlex.split(line.split(": ", 1)[1])]
    assert resolve(split_arguments(words)[1] | {"adapt": False}, graph) == resolve({}, graph)


def test_a_saved_config_keeps_class_weights_off():
    graph = planted(shares=(40, 1))
    assert resolve({}, graph).train.class_weights
    assert not resolve(resolve({"train.class_weights": None}, graph).as_table(), graph).train.class_weights


def test_a_named_layer_is_built_plainly():
    model = resolve({"model": "gat"}, planted(alike=0)).model
    assert (model.name, model.layers, model.residual, model.classifier) == ("gat", 2, False, False)


@pytest.mark.parametrize("given", [{"data.inductive": True}, {"model": "mlp"}])
def test_label_inputs_stay_off_where_no_labelled_neighbour_will_be_seen(given):
    assert not resolve(given, planted()).model.label_inputs


@pytest.mark.parametrize("graph", [planted(), planted(shares=(30, 1)), planted(train=15), typed_graph()])
def test_resolved_settings_resolve_to_themselves_and_ignore_test_labels(graph):
    config, labels = resolve({}, graph), graph.labels.copy()
    labels[graph.splits["test"]] = 0
    assert resolve(config.as_table(), graph) == config == resolve({}, replace(graph, labels=labels))


def test_homophily_is_that_of_the_edges_without_test_nodes():
    import networkx as nx

    graph = planted(alike=0.6)
    known = [*graph.splits["train"].tolist(), *graph.splits["val"].tolist()]
    whole = nx.Graph(graph.to_pyg().edge_index.T.tolist())
    whole.remove_edges_from(list(nx.selfloop_edges(whole)))
    nx.set_node_attributes(whole, dict(enumerate(graph.labels.tolist())), "y")
    expected = nx.attribute_assortativity_coefficient(whole.subgraph(known), "y")
    assert Traits(graph).homophily == pytest.approx(expected)


@pytest.mark.parametrize("name", recipe_names())
def test_each_recipe_learns_on_a_stand_in_and_leaves_no_rule_to_act(name, tmp_path):
    settings = {key: value for key, value in find_recipe(name).settings.items() if key != "data"}
    graph = two_relations() if "rgcn" in str(settings) else planted(nodes=200, shares=(1, 1), signal=3)
    brief = settings["train"] | {"epoch_min": 0, "epoch_max": 12, "val_every": 1}
    run = gtrain.train(graph, out=tmp_path, **settings | {"train": brief})
    assert run.metrics["network"]["test"][find_recipe(name).metric] >= 0.65  # chance is a half
    assert explain(settings, graph) == explain(settings, planted(train=15)) == []
