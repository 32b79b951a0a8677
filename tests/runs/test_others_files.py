"""No command replaces or mixes up what is not its own."""

import shutil
from pathlib import Path

import pytest

import gtrain
from gtrain import InputError, files
from gtrain.runs import output
from tests.experiments import commands
from tests.runs.test_output import rows_of, table_of
from tests.training.fixtures import SMALL, fit, graph_folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    return gtrain.train(graph_folder(folder), out=folder / "run", **SMALL)


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph_folder(tmp_path)
    Path("mine").mkdir()


def contents(folder="mine"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("line", ["train data --out mine --resume", "train mine --resume", "report mine"])
@pytest.mark.parametrize(
    "names",
    [
        ["config.toml"],
        ["config.toml", "predictions.csv"],
        ["config.toml", "run.json", "metrics.json", "report.html"],
        ["a run's config", "predictions.csv"],
    ],
    ids=", ".join,
)
def test_a_folder_that_is_no_run_is_refused_untouched(run, line, names):
    for name in names:
        if name == "a run's config":
            shutil.copy(run.path / "config.toml", "mine")
        else:
            Path("mine", name).write_text('{"format": 1}' if "json" in name else "train.epoch_max = 2\n")
    before = contents()
    status, printed = commands.gtrain(*line.split())
    assert status == 2, printed
    assert contents() == before


def test_a_run_that_was_killed_after_its_first_file_goes_on(run):
    shutil.copy(run.path / "config.toml", "mine")
    assert gtrain.train(out="mine", resume=True).metrics["test"] == run.metrics["test"]


def test_the_trainer_leaves_another_programs_history_and_weights():
    Path("mine/history.jsonl").write_text('{"epoch": 1, "loss": 0.5}\n')
    Path("mine/weights.safetensors").write_text("days of work")
    before = contents()
    with pytest.raises(InputError, match="not the history of a gtrain run"):
        fit(keep={"out": "mine", "resume": True})
    assert contents() == before


@pytest.mark.parametrize("name", ["results.csv", "runs.csv", "inference.csv", "results.md", "report.html"])
def test_an_experiment_leaves_files_that_have_its_tables_names(name):
    Path("e.toml").write_text('dataset = "data"\nsettings.train.epoch_max = 1')
    Path("mine", name).write_text("dataset,score\ncora,0.8\n")
    before = contents()
    status, printed = commands.gtrain("run", "e.toml", "--out", "mine")
    assert status == 2 and name in printed
    assert contents() == before


@pytest.mark.parametrize("header", ["user_id,prediction,confidence", "id,prediction,confidence,split,notes"])
def test_predictions_of_another_program_or_with_notes_stay(header):
    (file := Path("mine/p.csv")).write_text(f"{header}\n")
    with pytest.raises(InputError, match="holds no predictions"):
        output.write_table(file, table_of(["p", "q"]))
    assert file.read_text() == f"{header}\n"


def test_predictions_with_odd_class_names_are_replaced():
    for ids in (["p", "q"], ["r", "s"]):
        output.write_table(Path("p.csv"), table_of(ids, ("a,\nb", '"'), probabilities=True))
    assert [row["id"] for row in rows_of(Path("p.csv"))] == ["r", "s"]


def test_of_two_predictions_written_at_once_one_stays_whole(monkeypatch):
    out, write = Path("mine/p.csv"), output._write_csv

    def interrupted(file, table, path):
        monkeypatch.setattr(output, "_write_csv", write)
        output.write_table(out, table_of([f"other{number}" for number in range(50)]))
        write(file, table, path)

    monkeypatch.setattr(output, "_write_csv", interrupted)
    output.write_table(out, table_of(["p", "q"]))
    assert [row["id"] for row in rows_of(out)] == ["p", "q"]
    assert list(contents()) == [out]


def test_a_writer_that_fails_does_not_harm_another():
    with files.replacing(out := Path("mine/report.html")) as first:
        first.write_text("whole")
        with pytest.raises(KeyboardInterrupt), files.replacing(out):
            raise KeyboardInterrupt
    assert contents() == {out: b"whole"}
