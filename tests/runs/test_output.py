import csv

import numpy as np
import pytest
import scipy.special
import torch
from pyarrow import parquet

from gtrain import InputError
from gtrain.graph.build.raw import Edges, Nodes, RawGraph, build_graph
from gtrain.runs.output import prediction_table, write_table


def graph_of(ids, labels, classes=None, test=()):
    splits = {"train": [0, 1], "val": [], "test": list(test)}
    return build_graph(RawGraph([Nodes(len(ids), None, ids)], [Edges([0], [1])], labels, splits, classes))


def table_of(ids, classes=("a", "b"), **options):
    labels = np.arange(len(ids)) % 2
    logits = torch.eye(2)[labels]
    return prediction_table(graph_of(ids, labels, classes), np.arange(len(ids)), logits, **options)


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_rows_are_in_the_users_ids_and_classes():
    graph = graph_of(["p", "q", "r", "s"], ["dog", "eel", "cat", None], test=[2])
    logits = torch.tensor([[0.0, 2], [1, 0], [0, 3]])
    table = prediction_table(graph, np.array([3, 0, 2]), logits, probabilities=True, embeddings=-logits)
    shares = scipy.special.softmax(logits.numpy(), axis=1)
    assert table.to_pydict() == {
        "id": ["s", "p", "r"],
        "prediction": ["eel", "dog", "eel"],
        "confidence": pytest.approx(shares.max(axis=1)),
        "split": ["", "train", "test"],
        "p_dog": pytest.approx(shares[:, 0]),
        "p_eel": pytest.approx(shares[:, 1]),  # the model has no output for cats, which only test nodes are
        "embedding_0": [0, -1, 0],
        "embedding_1": [-2, 0, -3],
    }


def test_several_labels_are_joined_and_confidence_is_of_the_whole_set():
    graph = graph_of(["p", "q"], np.array([[1, 0, 1], [0, 1, 0]]), ["a", "b", "c"])
    shares = torch.tensor([[0.9, 0.2, 0.6], [0.1, 0.3, 0.4]])
    table = prediction_table(graph, np.arange(2), shares.logit(), probabilities=True).to_pydict()
    assert table["prediction"] == ["a|c", ""]
    assert table["confidence"] == pytest.approx([0.9 * 0.8 * 0.6, 0.9 * 0.7 * 0.6])
    assert table["p_b"] == pytest.approx([0.2, 0.3])


@pytest.mark.parametrize("odd", ["plain", "a,b", 'say "x"', "two\nlines", "back\rto", "größe 名"])
def test_text_comes_back_from_csv_as_it_was(tmp_path, odd):
    table = table_of(["007", odd], classes=(odd, "NA"), probabilities=True)
    write_table(tmp_path / "out.csv", table)
    rows = rows_of(tmp_path / "out.csv")
    assert [(row["id"], row["prediction"]) for row in rows] == [("007", odd), (odd, "NA")]
    assert [np.float32(row[f"p_{odd}"]) for row in rows] == table[f"p_{odd}"].to_pylist()


def test_formulas_are_guarded_in_csv_and_exact_in_parquet(tmp_path, caplog):
    formulas, harmless = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1"], ["-1", "+2.5", "-1e-3", "-", "a=b"]
    table = table_of(formulas + harmless, classes=("=A1", "-1"))
    write_table(tmp_path / "out.parquet", table)
    assert parquet.read_table(tmp_path / "out.parquet") == table
    assert not caplog.text
    write_table(tmp_path / "out.csv", table)
    rows = rows_of(tmp_path / "out.csv")
    assert [row["id"] for row in rows] == [f"'{text}" for text in formulas] + harmless
    assert {row["prediction"] for row in rows} == {"'=A1", "-1"}
    assert "10 cells" in caplog.text
    assert "Parquet" in caplog.text


@pytest.mark.parametrize("name", ["out.xlsx", "out", "file/out.csv"])
def test_a_bad_destination_is_named_and_nothing_is_written(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=name):
        write_table(tmp_path / name, table_of(["p", "q"]))
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
