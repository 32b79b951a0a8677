import re

import pytest

from gtrain import InputError
from gtrain.runs.config import located_files, merge, parse, read_toml


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("train.epochs_max", "train.epoch_max"),
        ("lr", "train.lr"),
        ("trian.lr", "train.lr"),
        ("model.hiden", "model.hidden"),
        ("sampler.fanout", "sampler.fanouts"),
        ("sead", "seed"),
        ("epochs", "train.epoch_max"),
        ("learning_rate", "train.lr"),
        ("layer", "model.layers"),
    ],
)
def test_an_unknown_key_is_answered_with_the_nearest(key, meant):
    with pytest.raises(InputError, match=re.escape(f"Unknown key '{key}'. Did you mean '{meant}'?")):
        parse(merge({key: 1}))


@pytest.mark.parametrize(
    ("key", "value"), [("train.lr", "fast"), ("model.dropout", 1), ("seed", -1), ("train.lr", float("nan"))]
)
def test_a_bad_value_is_quoted_with_its_key(key, value):
    with pytest.raises(InputError, match=re.escape(f"{key}={value!r}")):
        parse(merge({key: value}))


def test_later_layers_win_key_by_key():
    merged = merge({"train": {"lr": 1, "patience": 2}, "model": "gcn"}, {"train.lr": 3, "model.layers": 4})
    assert merged == {"train": {"lr": 3, "patience": 2}, "model": {"name": "gcn", "layers": 4}}


def test_another_sampler_drops_the_first_ones_keys():
    merged = merge({"sampler": {"name": "neighbor", "fanouts": [2, 2]}}, {"sampler": "full"})
    assert merged == {"sampler": {"name": "full"}}


def test_epoch_max_wins_over_the_default_epoch_min():
    assert parse(merge({"train.epoch_max": 2})).train.least_epochs == 2


def test_a_broken_file_is_named(tmp_path):
    (tmp_path / "a.toml").write_text("train.lr = ")
    with pytest.raises(InputError, match=r"a\.toml cannot be read"):
        read_toml(tmp_path / "a.toml")


def test_file_names_are_looked_for_in_the_data_folder_and_then_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name in ("data/a.csv", "a.csv", "b.csv", "data/label"):
        (tmp_path / name).touch()
    given = {"nodes": "a.csv", "edges": "b.csv", "label": "label", "id": "user.id"}
    found = {"data.nodes": str(tmp_path / "data" / "a.csv"), "data.edges": str(tmp_path / "b.csv")}
    assert located_files({"data": given}, "data") == found


def test_a_sheet_is_found_by_its_workbook(tmp_path):
    (tmp_path / "book.xlsx").touch()
    found = located_files({"data": {"nodes": "book.xlsx#Shops"}}, tmp_path)
    assert found["data.nodes"] == f"{tmp_path.resolve()}/book.xlsx#Shops"
