import csv
import json
import tomllib

import psutil
import pytest
import torch
from safetensors.torch import load_file

import gtrain
from gtrain import InputError, chunked_pass
from gtrain.models import build_model
from tests.graphs import plain_graph, same_weights
from tests.training.fixtures import SMALL, graph_folder, without_timings

ROW = {"epoch", "lr", "train_loss", "train_accuracy", "val_loss", "val_accuracy"}
TIMINGS = {"train_seconds", "wait_seconds", "val_seconds"}


def weights(run):
    return load_file(run.path / "weights.safetensors")


def test_the_folder_holds_the_history_and_the_best_weights_exact_scores(tmp_path):
    graph = plain_graph()
    run = gtrain.train(graph, out=tmp_path / "run", **SMALL)
    history = [json.loads(line) for line in (run.path / "history.jsonl").read_text().splitlines()]
    assert history == run.history
    assert [row["epoch"] for row in history] == [1, 2, 3, 4]
    assert all(row.keys() >= ROW | TIMINGS for row in history)

    metrics = json.loads((run.path / "metrics.json").read_text())
    best = max(history, key=lambda row: row["val_accuracy"])
    network = metrics["network"]
    assert (metrics["best_epoch"], network["val"]["accuracy"]) == (best["epoch"], best["val_accuracy"])
    assert metrics["test"].keys() >= {"accuracy", "macro_f1", "micro_f1"}
    assert metrics["seconds"].keys() >= {"load", "prepare", "train", "inference"}
    assert 50 < metrics["peak_memory_mib"] < psutil.virtual_memory().total >> 20  # in MiB, with torch loaded
    assert "sampled" not in metrics

    model = build_model(graph, **tomllib.loads((run.path / "config.toml").read_text())["model"])
    model.load_state_dict(weights(run))
    predicted, test = chunked_pass(model, graph).argmax(dim=1).numpy(), graph.splits["test"]
    assert network["test"]["accuracy"] == (predicted[test] == graph.labels[test]).mean()
    rows = list(csv.DictReader((run.path / "predictions.csv").read_text().splitlines()))
    assert list(rows[0])[:4] == ["id", "prediction", "confidence", "split"]
    right = [rows[node]["prediction"] == graph.classes[graph.labels[node]] for node in test]
    assert metrics["test"]["accuracy"] == sum(right) / len(right)


def test_an_evaluation_sampler_validates_and_adds_sampled_scores(tmp_path):
    run = gtrain.train(plain_graph(), out=tmp_path / "run", eval_sampler={"fanouts": [1, 1]}, **SMALL)
    loss = run.history[run.metrics["best_epoch"] - 1]["val_loss"]
    assert loss == run.metrics["sampled"]["val"]["loss"] != run.metrics["val"]["loss"]


def test_the_saved_config_repeats_a_run_bit_for_bit(tmp_path):
    data = graph_folder(tmp_path)
    first = gtrain.train(data, out=tmp_path / "first", seed=3, data={"directed": True}, **SMALL)
    torch.manual_seed(99)
    again = gtrain.train(out=tmp_path / "again", config=first.path / "config.toml")
    other = gtrain.train(out=tmp_path / "other", config=first.path / "config.toml", seed=4)
    assert same_weights(weights(first), weights(again))
    assert not same_weights(weights(first), weights(other))
    assert without_timings(first.history) == without_timings(again.history)
    for name in ("config.toml", "predictions.csv"):
        assert (first.path / name).read_bytes() == (again.path / name).read_bytes()


@pytest.mark.parametrize("val_every", [0, 1])
def test_the_weights_are_saved_before_the_final_evaluation(tmp_path, monkeypatch, val_every):
    settings = {**SMALL, "train.val_every": val_every}
    whole = gtrain.train(plain_graph(), out=tmp_path / "whole", **settings)
    monkeypatch.setattr("gtrain.runs.train.finish", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        gtrain.train(plain_graph(), out=tmp_path / "broken", **settings)
    assert same_weights(load_file(tmp_path / "broken" / "weights.safetensors"), weights(whole))


def test_a_folder_with_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        gtrain.train(plain_graph(), out=tmp_path, **SMALL)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_runs_without_a_folder_are_numbered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = graph_folder(tmp_path)
    assert [gtrain.train(data, **SMALL).path.as_posix() for _ in "12"] == ["runs/data-1", "runs/data-2"]


def test_a_run_leaves_torchs_generator_as_it_was(tmp_path):
    graph, before = plain_graph(), torch.get_rng_state()
    gtrain.train(graph, out=tmp_path / "run", **SMALL)
    assert torch.equal(torch.get_rng_state(), before)
