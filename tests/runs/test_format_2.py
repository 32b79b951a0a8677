"""A store, a run and weights of version 2, as first written, open and pass their checksums."""

import zipfile
from pathlib import Path

import pytest

import gtrain
from tests.experiments import commands


@pytest.fixture(autouse=True)
def _unpacked(tmp_path, monkeypatch):
    with zipfile.ZipFile(Path(__file__).parent / "samples" / "format-2.zip") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def test_the_run_answers_on_the_store_as_it_did():
    found, saved = gtrain.load_run("run").predict().to_pydict(), commands.read_csv("run/predictions.csv")
    assert found["prediction"] == [row["prediction"] for row in saved]
    assert found["confidence"] == pytest.approx([float(row["confidence"]) for row in saved], abs=1e-4)
    for line in ("inspect store --verify", "report run"):
        assert commands.gtrain(*line.split())[0] == 0


@pytest.mark.parametrize(
    "name",
    ["store/0.ids.text.npy", "run/schema/0.ids.text.npy", "run/weights.safetensors", "run/split.safetensors"],
)
def test_their_checksums_still_count(name):
    data = Path(name).read_bytes()
    Path(name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(gtrain.InputError, match=f"{Path(name).name}.*checksum"):
        gtrain.load_run("run").predict()
