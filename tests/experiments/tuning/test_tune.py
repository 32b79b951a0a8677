import json
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from gtrain.experiments.tuning import tune
from gtrain.inference import metrics
from tests.experiments.commands import gtrain, read_csv
from tests.training.fixtures import graph_folder

search = pytest.importorskip("gtrain.experiments.tuning.search", exc_type=ImportError)
SMALL = "model.hidden=8", "train.epoch_max=4", "model.name=gcn"


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph_folder(tmp_path, nodes=120, edges=500)


def tuned(*arguments, out="out", space=None):
    if space:
        Path("space.toml").write_text(space)
    return gtrain(
        "tune", "data", "--out", out, *SMALL, *arguments, *(["--space", "space.toml"] if space else [])
    )


def trials(out="out", without=("seconds",)):
    return [{k: v for k, v in row.items() if k not in without} for row in read_csv(f"{out}/trials.csv")]


@pytest.mark.parametrize(("monitor", "best"), [("accuracy", max), ("loss", min)])
def test_the_best_config_keeps_fixed_keys_and_trains_to_the_best_score(monitor, best):
    Path("mine.toml").write_text("model.dropout = 0.125\nsampler.fanouts = [3, 3]")
    assert tuned("--trials", 4, "--config", "mine.toml", f"train.monitor={monitor}")[0] == 0
    rows, model = trials(), tomllib.loads(Path("out/best.toml").read_text())["model"]
    assert len({row["train.lr"] for row in rows}) == 4 and rows[0]["train.lr"] == ""
    assert not rows[1].keys() & {"model.dropout", "model.layers", "model.hidden", "model.name"}
    assert (model["dropout"], model["layers"], model["hidden"], model["name"]) == (0.125, 2, 8, "gcn")
    assert gtrain("train", "--config", "out/best.toml", "--out", "run")[0] == 0
    reached = json.loads(Path("run/metrics.json").read_text())["network"]["val"][monitor]
    assert reached == pytest.approx(best(float(row[f"val_{monitor}"]) for row in rows))


def test_no_test_node_is_scored_and_test_labels_change_nothing(monkeypatch):
    scored, labels, test = set(), np.load("data/y.npy"), np.load("data/test_idx.npy")
    real = metrics.evaluate
    for module in [
        m for n, m in sys.modules.items() if n[:7] == "gtrain." and vars(m).get("evaluate") is real
    ]:
        monkeypatch.setattr(module, "evaluate", lambda g, n, *a, **k: scored.update(n) or real(g, n, *a, **k))
    tuned("--trials", 3, "model.label_inputs=true")
    assert scored and not scored & set(test)
    labels[test] = (labels[test] + 1) % 3
    np.save("data/y.npy", labels)
    tuned("--trials", 3, "model.label_inputs=true", out="other")
    assert trials("other") == trials()


def test_a_resumed_search_ends_as_an_unbroken_one(monkeypatch):
    tuned("--trials", 4, out="whole")
    fit, calls = search.train.fit, []

    def interrupted(*given):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return fit(*given)

    monkeypatch.setattr(search.train, "fit", interrupted)
    assert tuned("--trials", 4)[0] == 130 and len(trials()) == 2
    assert gtrain("tune", "--out", "out", "--resume", "--trials", 4, "--space", "out/space.toml")[0] == 0
    assert trials(without=("trial", "seconds")) == trials("whole", without=("trial", "seconds"))


def test_another_search_is_not_mixed_in():
    tuned("--trials", 1)
    assert "--resume" in tuned("--trials", 1)[1]
    assert "model.hidden=8" in tuned("--resume", "model.hidden=16")[1]
    assert "another space" in tuned("--resume", space="train.lr = [0.1]")[1]
    np.save("data/x.npy", np.load("data/x.npy") + 1)
    assert "data is not" in tuned("--resume")[1]
    assert len(trials()) == 1


def test_hopeless_trials_are_pruned_and_failed_ones_recorded(monkeypatch):
    rates = iter([0.05, 0.05, 0.05, 1e-9, 1e30, 0.05])
    monkeypatch.setattr(search, "suggest", lambda *_: {"train.lr": next(rates)})
    assert tuned("--trials", 7, "train.lr=0.05", "train.monitor=loss", "model.norm=none")[0] == 0
    hopeless, diverged, last = trials()[4:]
    assert (hopeless["state"], hopeless["epochs"]) == ("pruned", "2")
    assert diverged["state"] == "fail" and "train.lr" in diverged["error"]
    assert (last["state"], last["epochs"]) == ("complete", "4")


def test_the_time_budget_ends_the_running_trial_and_counts_on_resume():
    assert tuned("--minutes", 1e-9)[0] == 0
    assert tuned("--minutes", 1e-9, "--resume")[0] == 0
    assert [(row["state"], row["epochs"]) for row in trials()] == [("out of time", "1")]
    assert Path("out/best.toml").is_file()


def test_a_space_of_ones_own_replaces_the_default():
    space = "[sampler]\nfanouts = [[2, 2], [3]]\nbatch_size = {low = 20, high = 30}"
    assert tuned("--trials", 4, "sampler.name=neighbor", space=space, out="a?b%20")[0] == 0
    for row in trials("a?b%20")[1:]:
        assert row["sampler.fanouts"] in ("[2, 2]", "[3]") and 20 <= int(row["sampler.batch_size"]) <= 30
        assert "train.lr" not in row and row["state"] == "complete"
    assert Path("a?b%20/study.db").is_file()


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("train.lr = 0.1", "no space"),
        ("train.rl = [0.1]", "train.lr"),
        ("train.lr = {low = 0.1, high = 0.01}", "low below high"),
        ("model.dropout = {low = 0.0, high = 1.5}", "model.dropout=1.5"),
        ("model.hidden = [4, 16]", "fixed on the command line"),
        ("data.split_seed = [0, 1]", "cannot be tuned"),
        ("# nothing", "nothing to tune"),
    ],
)
def test_a_bad_space_is_refused_before_anything_is_written(space, message):
    status, printed = tuned(space=space)
    assert status == 2 and message in printed and not Path("out").exists()


def test_without_optuna_the_message_names_the_extra(monkeypatch):
    monkeypatch.setattr(tune, "find_spec", lambda name: None)
    status, printed = tuned()
    assert status == 2 and "pip install optuna" in printed
