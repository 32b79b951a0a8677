"""The rules that choose defaults, and what they reach on made-up graphs of each hard kind."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

import gtrain
from gtrain import load_graph
from gtrain.cli.common import split_arguments
from gtrain.runs.defaults import choices, resolve
from gtrain.runs.recipes import find_recipe, recipe_names
from gtrain.runs.traits import Traits
from tests.graphs import typed_graph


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


LARGE = planted(nodes=60_000, degree=1)
HARD = {
    "few labels": (planted(train=15), "accuracy", 0.9),
    "no features": (planted(features=False), "accuracy", 0.9),
    "few labels and no features": (planted(train=30, features=False, alike=0.95), "accuracy", 0.85),
    "heterophily": (planted(alike=0.0, shares=(1,) * 5), "accuracy", 0.9),
    "imbalance": (planted(nodes=2000, shares=(97, 3), alike=0.99, signal=1.5), "balanced_accuracy", 0.8),
}


@pytest.mark.parametrize(("graph", "score", "least"), HARD.values(), ids=HARD)
def test_defaults_hold_on_a_hard_graph(graph, score, least, tmp_path):
    run = gtrain.train(graph, out=tmp_path, train={"epoch_max": 80})
    assert run.metrics["test"][score] >= least
    assert (tmp_path / "defaults.txt").read_text().splitlines() == explain({"train.epoch_max": 80}, graph)


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (planted(), {"sampler.name": "full", "model.name": "sage", "model.label_inputs": True}),
        (planted(train=15), {"model.name": "gcn", "model.label_inputs": False, "train.weight_decay": 5e-4}),
        (planted(alike=0), {"model.name": "sage", "model.layers": 5, "model.norm": "batch"}),
        (planted(features=False), {"model.label_inputs": True, "model.embeddings": "non_target"}),
        (planted(shares=(4, 1)), {"train.monitor": "loss", "train.class_weights": None}),
        (planted(nodes=2000, shares=(40, 1, 1)), {"train.monitor": "macro_f1"}),
        (planted(shares=(40, 1)), {"train.monitor": "loss"}),
        (planted(train=15, alike=0), {"model.name": "sage", "model.layers": 2}),
        (LARGE, {"sampler.name": "cluster", "train.patience": 4}),
        (planted(nodes=60_000, degree=1, train=500), {"sampler.name": "neighbor", "train.patience": 50}),
        (typed_graph(), {"model.name": "rgcn", "train.monitor": "loss"}),
        (typed_graph(multi_label=True), {"train.monitor": "micro_f1"}),
    ],
)
def test_settings_follow_the_graph(graph, expected):
    table = resolve({}, graph).as_table()
    assert {key: table[key.split(".")[0]].get(key.split(".")[1]) for key in expected} == expected


def test_what_the_user_sets_wins_and_is_not_explained():
    graph, given = planted(alike=0), {"sampler.fanouts": [3, 3, 3], "train.lr": 0.5, "model.norm": "none"}
    config = resolve(given, graph)
    assert (config.as_table()["sampler"]["name"], config.model.layers) == ("neighbor", 3)
    assert (config.train.lr, config.model.norm) == (0.5, "none")
    assert not any(f"{key}=" in line for line in explain(given, graph) for key in given)


@pytest.mark.parametrize(
    ("graph", "given", "key", "expected"),
    [
        (LARGE, {"train.epoch_min": 90}, "train.epoch_max", 90),
        (LARGE, {"train.patience": 50}, "train.epoch_max", 200),
        (LARGE, {"train.patience": 50}, "train.lr_patience", 25),
        (LARGE, {"train.max_minutes": 60}, "train.epoch_max", 100_000),
        (LARGE, {"train.micro_batch": 32}, "train.epoch_max", 400),
        (LARGE, {"sampler.batch_size": 20_000}, "train.epoch_max", 400),
        (planted(shares=(4, 1)), {"train.monitor_mode": "max"}, "train.monitor", "accuracy"),
        (planted(shares=(4, 1)), {"train.class_weights": "balanced"}, "train.monitor", "balanced_accuracy"),
        (planted(shares=(40, 1)), {"train.loss": "torch:mul"}, "train.class_weights", None),
        (planted(features=False), {"model.embeddings": "all"}, "model.embeddings", "all"),
        (planted(), {"model": "mlp"}, "final.correct_and_smooth", False),
    ],
)
def test_no_rule_undoes_what_a_setting_means(graph, given, key, expected):
    section, name = key.split(".")
    assert resolve(given, graph).as_table()[section].get(name) == expected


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
def test_each_recipe_trains_on_a_stand_in_and_leaves_no_rule_to_act(name, tmp_path):
    settings = {key: value for key, value in find_recipe(name).settings.items() if key != "data"}
    graph = typed_graph(papers=200) if "rgcn" in str(settings) else planted(nodes=200, shares=(1, 1))
    brief = settings["train"] | {"epoch_min": 0, "epoch_max": 2, "val_every": 1}
    run = gtrain.train(graph, out=tmp_path, **settings | {"train": brief})
    assert np.isfinite(run.history[-1]["train_loss"])
    assert 0 < run.metrics["test"][find_recipe(name).metric] <= 1
    assert explain(settings, graph) == explain(settings, planted(train=15)) == []
