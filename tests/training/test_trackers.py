import json
import sqlite3
from contextlib import closing

import pytest

from gtrain import InputError
from gtrain.training import records
from tests.training.fixtures import fit


def run_with_a_lost_epoch(folder, tracker):
    """The third epoch is tracked, lost with its checkpoint, and trained again."""
    fit(trackers=tracker, checkpoint_every=1, keep={"out": folder})
    (folder / records.CHECKPOINT).unlink()
    run = fit(trackers=tracker, epoch_max=4, keep={"out": folder, "resume": True})
    return [(row["epoch"], pytest.approx(row["val_loss"])) for row in run.history]


def test_the_console_gets_a_line_an_epoch(capsys):
    run = fit(trackers="console", monitor="macro_f1")
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 3
    assert f"train loss {run.history[2]['train_loss']:.4f}" in lines[2]
    assert f"macro_f1 {run.history[2]['val_macro_f1']:.2%}" in lines[2]


def test_tensorboard_reads_each_epoch_once(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    expected = run_with_a_lost_epoch(tmp_path, "tensorboard")
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("val_loss")] == expected


def test_mlflow_reads_each_epoch_once(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    expected = run_with_a_lost_epoch(folder := tmp_path / "run", "mlflow")
    client = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("gtrain").experiment_id])
    assert run.info.run_id == json.loads((folder / "mlflow.json").read_text())["run_id"]
    assert (run.info.status, run.data.params["train.lr"]) == ("FINISHED", "0.003")
    assert (
        sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, "val_loss")) == expected
    )
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize("name", ["what?mode=ro", "100%25 a%20b#c"])
def test_mlflows_database_lies_in_the_run_whatever_its_name(tmp_path, monkeypatch, name):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    pytest.importorskip("mlflow")
    pytest.importorskip("sqlalchemy", minversion="2.1")
    fit(trackers="mlflow", keep={"out": name})
    assert [path.name for path in tmp_path.iterdir()] == [name]
    with closing(sqlite3.connect(tmp_path / name / "mlflow.db")) as database:
        assert database.execute("SELECT count(*) FROM metrics WHERE key = 'lr'").fetchone() == (3,)


def test_a_tracker_that_cannot_work_says_why(monkeypatch):
    monkeypatch.setattr("gtrain.training.trackers.find_spec", lambda name: True)
    with pytest.raises(InputError, match="needs a folder"):
        fit(trackers="tensorboard")
    monkeypatch.setattr("gtrain.training.trackers.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install mlflow-skinny sqlalchemy alembic$"):
        fit(trackers="mlflow")
