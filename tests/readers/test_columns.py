"""Column kinds and their encoders."""

import sys
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import StandardScaler

from gtrain import InputError, load_graph
from tests.readers.helpers import features_of

COUNT = 60
RNG = np.random.default_rng(0)
WORDS = ["red", "green", "blue", "small", "large", "round", "flat", "old"]
TEXTS = [" ".join(RNG.choice(WORDS, 5)) for _ in range(COUNT)]
LABELS = RNG.choice(["a", "b", "c"], COUNT)


def graph_with(values, name="c", **options):
    values = list(values) * (COUNT // len(values))
    split = ["train"] * 40 + ["val"] * 10 + ["test"] * 10
    nodes = pa.table({"id": np.arange(COUNT), "label": LABELS, "split": split, name: values})
    return load_graph({"nodes": nodes, "edges": pa.table({"src": [0], "dst": [1]})}, **options)


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("number", ["1.5", "-2", "", "n/a"]),
        ("number", ["$1,200.50", "$3"]),
        ("category", ["north", "south", None]),
        ("category", ["01234", "99501"]),
        ("category", [True, False]),
        ("list", ["a|b", "b", "c|a"]),
        ("list", [["a"], ["a", "b"]]),
        ("vector", [[0.5, 1.0], [2.0, -1.0]]),
        ("date", ["2021-03-04", "31/12/2020", "5 March 2019"]),
        ("text", TEXTS),
        (None, [f"u{n * 7919:x}" for n in range(COUNT)]),
        (None, range(COUNT)),
        (None, ["same"]),
    ],
)
def test_kinds_are_inferred(kind, values):
    assert [encoder["kind"] for encoder in graph_with(values).target.encoders] == ([kind] if kind else [])


def test_kinds_can_be_overridden():
    assert features_of(graph_with([1, 2, 3], columns={"C": "category"}))[:3].tolist() == np.eye(3).tolist()
    assert graph_with([1, 2, 3], features=[]).target.features is None
    with pytest.raises(InputError, match="no column 'd'"):
        graph_with([1, 2, 3], features=["d"])
    with pytest.raises(InputError, match="is the id, the label or the split"):
        graph_with([1, 2, 3], features=["label"])


def test_numbers_are_scaled_and_gaps_marked():
    values = RNG.normal(5, 3, COUNT)
    values[::7] = np.nan
    expected = np.nan_to_num(StandardScaler().fit_transform(values[:, None]))
    np.testing.assert_allclose(features_of(graph_with(values)), np.c_[expected, np.isnan(values)], atol=1e-6)


def test_text_is_tf_idf():
    graph, reference = graph_with(TEXTS), TfidfVectorizer(sublinear_tf=True)
    expected = reference.fit_transform(TEXTS).toarray()
    order = [reference.vocabulary_[word] for word in graph.target.encoders[0]["words"]]
    np.testing.assert_allclose(features_of(graph), expected[:, order], atol=1e-5)


def test_a_text_model_encodes_text(monkeypatch):
    model = SimpleNamespace(encode=lambda texts, **_: [[len(text), 1] for text in texts])
    monkeypatch.setitem(
        sys.modules, "sentence_transformers", SimpleNamespace(SentenceTransformer={"m": model}.get)
    )
    assert features_of(graph_with(TEXTS, text_model="m"))[:, 0].tolist() == list(map(len, TEXTS))
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(InputError, match="library sentence-transformers"):
        graph_with(TEXTS, text_model="m")


def test_an_ambiguous_date_is_asked_about():
    with pytest.raises(InputError, match=r"01/02/2024.*data\.day_first"):
        graph_with(["01/02/2024", "03/01/2024"])
    written, iso = (
        graph_with(["01/02/2024", "03/01/2024"], day_first=True),
        graph_with(["2024-02-01", "2024-01-03"]),
    )
    assert features_of(written).tolist() == features_of(iso).tolist()


@pytest.mark.parametrize(
    ("values", "leaks"),
    [
        ([f"is {label}" for label in LABELS], True),
        ([ord(label) + RNG.random() / 2 for label in LABELS], True),
        (RNG.choice(["x", "y", "z"], COUNT), False),
        (RNG.random(COUNT), False),
    ],
)
def test_a_column_that_gives_the_label_away(values, leaks, caplog):
    graph_with(values)
    assert ("gives the label away" in caplog.text) == leaks


@pytest.mark.parametrize(("values", "other"), [(list(RNG.random(COUNT)), 1e6), (TEXTS, "quite new words")])
def test_inductive_encoders_see_training_nodes_only(values, other):
    def training_rows(cells, inductive):
        return features_of(graph_with(cells, inductive=inductive))[:40].tolist()

    altered = values[:40] + [other] * 20
    assert training_rows(values, True) == training_rows(altered, True)
    assert training_rows(values, False) != training_rows(altered, False)
