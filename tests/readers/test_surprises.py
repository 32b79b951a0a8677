"""Ordinary files that could be taken for something else without a word."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from gtrain import InputError, load_graph
from gtrain.cli.common import split_arguments, table_flags
from gtrain.readers.align import load_like
from gtrain.readers.schema import Schema
from gtrain.runs.config import merge
from tests.readers.helpers import edges_of, features_of, labels_of, node_names, pairs_of, write

pd = pytest.importorskip("pandas")

COUNT = 40
NODES = pd.DataFrame({"id": range(COUNT), "label": ["stays", "left"] * (COUNT // 2)})
EDGES = pd.DataFrame({"src": range(COUNT - 1), "dst": range(1, COUNT)})


def frames(nodes=NODES, edges=EDGES):
    return {"nodes": nodes, "edges": edges}


def typed(advice):
    """Return the data.* keys that a shell would make of the last words of a message."""
    return merge(split_arguments(shlex.split(advice.removesuffix(".")))[1])["data"]


@pytest.mark.parametrize("first", ["", "Unnamed: 0", "Row", "row_number"])
def test_row_numbers_are_not_the_ids(first, tmp_path):
    rows = [[first, "Customer ID", "label"], [0, 2, "a"], [1, 0, "b"], [2, 1, "b"]]
    graph = load_graph(write(tmp_path, nodes_csv=rows, edges_csv="src,dst\n0,1\n"))
    assert labels_of(graph) == {"2": "a", "0": "b", "1": "b"}


def test_two_columns_that_may_be_the_ids(tmp_path):
    rows = [["rank", "customerId", "label"], [0, 2, "a"], [1, 0, "b"], [2, 1, "b"]]
    with pytest.raises(InputError, match="may be 'rank' or 'customerId'"):
        load_graph(write(tmp_path, nodes_csv=rows, edges_csv="src,dst\n0,1\n"))
    rows[0][0] = "Account no."
    assert labels_of(load_graph(write(tmp_path, nodes_csv=rows)))["0"] == "a"


def test_a_first_column_that_no_edge_names():
    nodes = NODES.rename(columns={"id": "member"}).assign(name=[f"n{n}" for n in range(COUNT)]).iloc[:, ::-1]
    with pytest.raises(InputError, match="--id member"):
        load_graph(frames(nodes, edges := EDGES.set_axis(["a", "b"], axis=1).assign(note="x")))
    with pytest.raises(InputError, match="no column holds the ids in the column 'name'"):
        load_graph(frames(nodes.drop(columns="member"), edges))


@pytest.mark.parametrize("middle", [["2024-01-05", "2024-02-06", "2024-03-07"], [0.5, 99.0, 1.25]])
def test_a_date_or_an_amount_is_no_relation(middle):
    edges = pd.DataFrame({"payer": [0, 1, 2], "what": middle, "payee": [1, 2, 3]})
    graph = load_graph(frames(edges=edges), directed=True)
    assert set(edges_of(graph)) == {("0", "edge", "1"), ("1", "edge", "2"), ("2", "edge", "3")}


def test_edges_with_an_empty_end(caplog):
    edges = pd.DataFrame({"customer": [0, 1, 2], "referred by": [None, 0, None], "via": ["x", "y", "z"]})
    with pytest.raises(InputError, match=r"row 0, column 'referred by'.*unknown_ids=drop"):
        load_graph(frames(edges=edges))
    assert pairs_of(load_graph(frames(edges=edges), unknown_ids="drop")) == {("0", "1"), ("1", "0")}
    assert "2 rows have an empty end" in caplog.text


def test_a_node_table_alone(tmp_path):
    with pytest.raises(InputError, match="No edge table"):
        load_graph({"nodes": NODES})
    with pytest.raises(InputError, match="No edge table"):
        load_graph("digits", nodes="shops.csv")
    with pytest.raises(InputError, match=r"'shops\.csv'\) is called edges"):
        load_graph(write(tmp_path, shops_csv="id,label\n1,a\n"))


def test_codes_are_not_measurements_or_words():
    more = {
        "ZipCode": [10115, 80331, 50667, 20095] * (COUNT // 4),
        "Phone no.": [f"+44 20 {1000 + 37 * n}" for n in range(COUNT)],
        "band": pd.cut(np.arange(COUNT), 3),
    }
    encoders = load_graph(frames(NODES.assign(**more))).target.encoders
    assert {e["column"]: e["kind"] for e in encoders} == {"ZipCode": "category", "band": "category"}


def test_a_column_that_only_one_class_fills(caplog):
    days = pd.Series([f"2024-01-{n % 28 + 1:02}" for n in range(COUNT)])
    more = {"Ended (approx.)": days.where(NODES.label == "left"), "seen": days.where(NODES.id % 4 < 2)}
    load_graph(data := frames(NODES.assign(**more)))
    (warning,) = caplog.messages
    assert "'Ended (approx.)' gives the label away by which of its cells are empty" in warning
    graph = load_graph(data, **typed(warning.partition("leave it out with ")[2]))
    assert [encoder["column"] for encoder in graph.target.encoders] == ["seen"]


def test_settings_for_names_with_spaces():
    given = ["d", "data.columns.E-mail=skip", "data.columns.No. 1=text", "train.class_weights.a b=2"]
    assert split_arguments(given) == (
        "d",
        {"data.columns": {"E-mail": "skip", "No. 1": "text"}, "train.class_weights": {"a b": 2}},
    )


@pytest.mark.parametrize("name", ["nan", "?", "Unknown"])
def test_the_advice_on_a_label_that_means_not_known_works(name, caplog):
    load_graph(data := frames(NODES.assign(label=NODES.label.where(NODES.id > 4, name))))
    assert load_graph(data, **typed(caplog.messages[0].partition(", set ")[2])).classes == ("left", "stays")


@pytest.mark.parametrize(("last", "mark"), [("a;b", ";"), ("a, b", ","), ("a, the other", None)])
def test_several_labels_in_a_cell(last, mark, caplog):
    load_graph(frames(NODES.assign(label=["a", "b", "a", last] * (COUNT // 4))))
    assert [message[-3] for message in caplog.messages] == [mark] * bool(mark)


def test_two_columns_that_may_be_the_labels(caplog):
    nodes = NODES.rename(columns={"label": "target"}).assign(Class=[1, 1, 2, 2] * (COUNT // 4))
    load_graph(frames(nodes), label="target")
    assert not caplog.messages
    load_graph(frames(nodes))
    assert "'Class' is predicted, and 'target' is a feature" in caplog.text


def described(*more):
    ends = {"src": {"type": "user", "column": "src"}, "dst": {"type": "page", "column": "dst"}}
    return {"nodes": {"user": {"file": NODES, "label": "label"}}, "edges": [e | ends for e in more]}


def test_a_type_whose_nodes_are_the_classes(caplog):
    visits = {"file": EDGES, "relation": "visits"}
    status = {"file": NODES.set_axis(["src", "dst"], axis=1), "relation": "status"}
    load_graph(described(visits, status), drop_relations="status")
    assert not caplog.messages
    load_graph(described(visits, status))
    assert "data.drop_relations=status" in caplog.text


def test_an_edge_table_that_is_no_longer_alone(tmp_path):
    write(tmp_path, visits_csv=EDGES.to_csv(index=False), follows_csv="src,dst\n0,1\n")
    old = load_graph(data := described({"file": tmp_path / "visits.csv"}))
    data["edges"].append({"file": tmp_path / "follows.csv"})
    graph, fallbacks, _ = load_like(Schema.of(old), data)
    assert edges_of(graph) == edges_of(old)
    assert fallbacks == {"edges of the unseen relation 'follows', left out": 1}


def test_ids_that_have_become_floats(tmp_path):
    schema = Schema.of(load_graph(frames()))
    nodes = NODES.astype({"id": float})[::-1].to_csv(index=False)
    edges = EDGES.set_axis(["a", "b"], axis=1).assign(note="x").to_csv(index=False)
    _, _, (rows,) = load_like(schema, write(tmp_path, nodes_csv=nodes, edges_csv=edges))
    assert rows.tolist() == list(range(COUNT))[::-1]
    _, _, (rows,) = load_like(schema, write(tmp_path, nodes_csv="id\n1.0\n1\n2.0\n", edges_csv="a,b,c\n"))
    assert rows.tolist() == [-1, 1, 2]


def test_classes_in_another_letter_case(tmp_path):
    nodes = NODES.assign(label=NODES.id % 2 == 0)
    old = load_graph(frames(nodes))
    write(tmp_path, nodes_csv=nodes.to_csv(index=False), edges_csv=EDGES.to_csv(index=False))
    graph, fallbacks, _ = load_like(Schema.of(old), tmp_path)
    assert (labels_of(graph), fallbacks) == (labels_of(old), {})
    old = load_graph(frames(NODES.assign(label=["a|b", "b"] * (COUNT // 2))), label_separator="|")
    graph, _, _ = load_like(Schema.of(old), frames(NODES.assign(label=["A|b", "a|B"] * (COUNT // 2))))
    assert (graph.labels == 1).all()


def test_anonymous_nodes_are_the_same_in_a_grown_file(tmp_path):
    pytest.importorskip("pyoxigraph")
    people = [f":p{n} :team :t{n % 2} ; :home [ :in [ :city :c{n} ] ], [ :city :x ] .\n" for n in range(6)]
    start, options = "@prefix : <http://example.org/> .\n", {"label_predicate": "team"}
    write(tmp_path, old_ttl="".join([start, *people[1:]]), new_ttl="".join([start, *people]))
    old, new = (load_graph(tmp_path / name, **options) for name in ("old.ttl", "new.ttl"))
    assert sum(name.startswith("_:") for name in node_names(new)) == 18
    assert set(edges_of(old)) < set(edges_of(new))


def test_a_category_that_has_become_a_float():
    old = load_graph(frames(NODES.assign(zip=["10115", "80331", "50667", ""] * (COUNT // 4))))
    new = frames(NODES.assign(zip=["10115.0", "80331.0", "50667.0", ""] * (COUNT // 4)))
    assert features_of(load_like(Schema.of(old), new).graph).tolist() == features_of(old).tolist()


@pytest.mark.parametrize(("factor", "warns"), [(1.5, False), (0.01, True), (1000, True)])
def test_numbers_in_another_unit(factor, warns, caplog):
    shares = np.random.default_rng(0).uniform(0, 100, COUNT)
    schema = Schema.of(load_graph(frames(NODES.assign(share=shares, flag=[0, 0, 0, 1] * (COUNT // 4)))))
    load_like(schema, frames(NODES.assign(share=shares * factor, flag=0)))
    assert ("another scale" in caplog.text) == warns


def test_kinds_cannot_change_after_training():
    data, kinds = frames(NODES.assign(size=NODES.id % 3)), {"size": "category"}
    schema = Schema.of(load_graph(data, columns=kinds))
    load_like(schema, data, columns=kinds)
    with pytest.raises(InputError, match="settled by training"):
        load_like(schema, data, columns={"size": "skip"})


def test_sheets_with_names_of_their_own(tmp_path, monkeypatch):
    pytest.importorskip("openpyxl")
    for name, nodes in {"old.xlsx": NODES, "new.xlsx": NODES[::-1]}.items():
        with pd.ExcelWriter(tmp_path / name) as book:
            nodes.to_excel(book, sheet_name="Customers", index=False)
            EDGES.to_excel(book, sheet_name="Referrals", index=False)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="'Customers', 'Referrals', and none is called edges"):
        load_graph("old.xlsx")
    flags = table_flags(Path("old.xlsx#Customers"), Path("old.xlsx#Referrals"), None, None)
    schema = Schema.of(old := load_graph(**merge(flags)["data"]))
    monkeypatch.chdir(tmp_path.parent)
    assert node_names(load_like(schema, None).graph) == node_names(old)
    assert node_names(load_like(schema, tmp_path / "new.xlsx").graph) == node_names(old)[::-1]
