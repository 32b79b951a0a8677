"""A damaged file of a run is refused by name, and never gives other answers."""

import json
import shutil
from pathlib import Path

import pytest

import gtrain
from tests.experiments import commands
from tests.runs.shops import SETTINGS, shop_rows, write_shops

TEXTS = ["config.toml", "run.json", "history.jsonl", "metrics.json", "schema/schema.json"]
ARRAYS = ["weights.safetensors", "split.safetensors", "schema/0.ids.text.npy", "schema/1.ids.offsets.npy"]
DAMAGE = {
    "zeroed": lambda data: data[: -len(data) // 4] + bytes(-(-len(data) // 4)),
    "empty": lambda data: b"",
    "cut at a line": lambda data: data[: data.rfind(b"\n", 0, len(data) * 3 // 4) + 1],
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return gtrain.train(write_shops(folder / "data", shop_rows()), out=folder / "run", **SETTINGS)


@pytest.fixture(autouse=True)
def _copied(whole, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(whole.path, "run")


def assert_refused(name, change, line="predict run --out p.csv"):
    before = (file := Path("run", name)).read_bytes()
    assert change(before) != before
    file.write_bytes(change(before))
    status, printed = commands.gtrain(*line.split())
    assert status == 2 and str(file) in printed, printed


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", TEXTS + ARRAYS)
def test_each_file_that_answers_need(name, damage):
    assert_refused(name, DAMAGE[damage])


@pytest.mark.parametrize("name", ARRAYS)
def test_one_bit_of_an_array(name):
    assert_refused(name, lambda data: data[:-8] + bytes([data[-8] ^ 1]) + data[-7:])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("schema/schema.json", b"bakery", b"bakerx"),
        ("metrics.json", b'"temperature": ', b'"temperature": 1'),
        ("weights.safetensors", b'"F32"', b'"I32"'),
    ],
)
def test_a_change_that_leaves_a_file_well_formed(name, old, new):
    assert_refused(name, lambda data: data.replace(old, new, 1))


@pytest.mark.parametrize(
    ("name", "damage", "line"),
    [
        ("config.toml", "empty", "report run"),
        ("config.toml", "empty", "train --out run --resume"),
        ("report.json", "zeroed", "report run"),
        ("weights.safetensors", "zeroed", "train --config run/config.toml train.init_from=run"),
        ("schema/0.ids.text.npy", "zeroed", "import {data} --like run --out store"),
    ],
)
def test_the_other_commands(whole, name, damage, line):
    assert_refused(name, DAMAGE[damage], line.format(data=whole.path.parent / "data"))


def test_other_line_ends_and_a_note_in_the_metrics_are_no_damage(whole):
    Path("run/metrics.json").write_text(json.dumps(whole.metrics | {"note": "deployed"}))
    for name in [*TEXTS, "report.json"]:
        Path("run", name).write_bytes(Path("run", name).read_bytes().replace(b"\n", b"\r\n"))
    assert gtrain.load_run("run").predict() == whole.predict()
    assert commands.gtrain("report", "run")[0] == 0
