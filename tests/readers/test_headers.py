"""Headers and shapes of tables: joined exports, graph databases, several labels a row, and advice."""

import json
import shlex

import numpy as np
import pytest
from typer.testing import CliRunner

from gtrain import InputError, load_graph
from gtrain.cli.main import app
from gtrain.graph.store import write_store
from gtrain.readers.align import load_like
from gtrain.readers.schema import Schema
from gtrain.readers.tables import delimited
from tests.readers.helpers import (
    EDGES,
    NODES,
    as_csv,
    edges_of,
    features_of,
    labels_of,
    pairs_of,
    told,
    write,
)

pd = pytest.importorskip("pandas")

EXPORTS = {
    "plain": as_csv,
    "byte-order marks": lambda rows: "\ufeff" + as_csv(rows),
    "quoted, with byte-order marks": lambda rows: (
        "\ufeff" + "".join('"' + '","'.join(r) + '"\n' for r in rows)
    ),
    "letter case": lambda rows: as_csv(
        [[name.upper() if len(rows) < 7 else name for name in rows[0]], *rows[1:]]
    ),
    "titles": lambda rows: "Shops of the north\n\n" + as_csv(rows),
    "padded titles": lambda rows: as_csv([["Shops", *[""] * (len(rows[0]) - 1)], *rows]),
    "comments": lambda rows: f"# {len(rows)} rows\n# " + as_csv(rows, "\t"),
}


@pytest.mark.parametrize("block", [150, 1 << 21])
@pytest.mark.parametrize("way", EXPORTS)
def test_joined_exports(way, block, tmp_path, monkeypatch):
    clean = load_graph(write(tmp_path / "clean", nodes_csv=NODES, edges_csv=EDGES))
    monkeypatch.setattr(delimited, "_BLOCK", block)
    nodes, edges = (EXPORTS[way](rows[:8]) + EXPORTS[way](rows[:1] + rows[8:]) for rows in (NODES, EDGES))
    assert told(load_graph(write(tmp_path, nodes_csv=nodes, edges_csv=edges))) == told(clean)


def test_a_repeated_header_adds_no_node_or_class(tmp_path, caplog):
    write(tmp_path, edges_csv="src,dst\na,b\nsrc,dst\nb,c\n", labels_csv="id,label\na,x\nid,label\nc,y\n")
    graph = load_graph(tmp_path)
    assert (list(graph.target.ids), graph.classes) == (["a", "b", "c"], ("x", "y"))
    assert "edges.csv: row 3 repeats the header" in caplog.text
    frame = pd.read_csv(tmp_path / "edges.csv")
    assert told(load_graph({"edges": frame, "labels": tmp_path / "labels.csv"})) == told(graph)
    with pytest.raises(InputError, match="row 3 is the header again, but in another order"):
        load_graph(write(tmp_path, edges_csv="src,dst\na,b\ndst,src\nb,c\n"))


PEOPLE = [["id", "label", "new id"], *([900 + n, "xy"[n % 2], (n * 5) % 12] for n in range(12))]
RING = [[n, (n + 1) % 12] for n in range(12)]


@pytest.mark.parametrize(
    "files",
    [
        {"edges_csv": [["from", "to"], *RING]},
        {"edges_csv": [["a", "b", "note"], *([*pair, "z"] for pair in RING)]},
        {
            "edges_csv": [["from", "to"], *RING],
            "nodes_csv": [PEOPLE[0], *([r[2] + 3, *r[1:]] for r in PEOPLE[1:])],
        },
    ],
)
def test_the_advice_names_the_column_that_the_edges_match(files, tmp_path):
    with pytest.raises(InputError) as caught:
        load_graph(write(tmp_path, **{"nodes_csv": PEOPLE} | files))
    flag, name = shlex.split(str(caught.value).partition("choose it with ")[2].removesuffix("."))
    assert flag == "--id" and "unknown_ids" not in str(caught.value)
    assert pairs_of(load_graph(tmp_path, id=name, directed=True)) == {(str(a), str(b)) for a, b in RING}


def test_adding_unknown_ids_that_another_column_holds(tmp_path, caplog):
    load_graph(write(tmp_path, nodes_csv=PEOPLE, edges_csv=[["from", "to"], *RING]), unknown_ids="add")
    assert "--id 'new id'" in caplog.text


@pytest.mark.parametrize(
    ("ids", "advice"),
    [
        (range(1, 13), "counts nodes from 0 and the other from 1"),
        ([f"{n:03}" for n in range(1, 12)] + ["0"], "Spell the ids alike"),
        ([f"u{n}" for n in range(12)], "Give both files the same ids"),
    ],
)
def test_ids_that_are_written_in_another_way(ids, advice, tmp_path):
    nodes = [["id", "label"], *zip(ids, "xy" * 6, strict=True)]
    with pytest.raises(InputError, match=advice):
        load_graph(write(tmp_path, nodes_csv=nodes, edges_csv=[["src", "dst"], *RING]))


@pytest.mark.parametrize("count", [4, 12, 300])
@pytest.mark.parametrize("names", ["numbers", "words"])
@pytest.mark.parametrize(("header", "index"), [(False, False), (True, True), (True, False)])
def test_an_adjacency_matrix_is_called_that(header, index, names, count, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK", 50_000)
    ids = list(range(count)) if names == "numbers" else [f"n{n}" for n in range(count)]
    matrix = np.random.default_rng(0).random((count, count)) < 0.3
    text = pd.DataFrame(matrix.astype(int), ids, ids).to_csv(header=header, index=index)
    write(tmp_path, nodes_csv=[["id", "label"], *zip(ids, "xy" * count, strict=False)], edges_csv=text)
    with pytest.raises(InputError, match="is an adjacency matrix"):
        load_graph(tmp_path)


def test_three_weighted_edges_are_no_matrix(tmp_path):
    write(tmp_path, nodes_csv="id,label\n0,x\n1,y\n2,x\n", edges_txt="0 1 1\n1 2 1\n2 0 1\n")
    assert pairs_of(load_graph(tmp_path, directed=True)) == {("0", "1"), ("1", "2"), ("2", "0")}


DATABASES = {
    "Neo4j": (
        "personId:ID(Person),:LABEL,age:int,tags:string[],x:float[],secret:IGNORE",
        ":START_ID(Person),:TYPE,:END_ID(Person),weight:float,:IGNORE",
    ),
    "Neptune": (
        "~id,~label,age:Int(single),tags:String[],x:Double[],secret:IGNORE",
        "~from,~label,~to,weight:Double,~id",
    ),
}
ROWS = "\na,cat,3,New York,0.5;1,p\nb,dog,4,Oslo;New York,2;3,q\nc,cat,9,Oslo,4;5,p\n"


@pytest.mark.parametrize("name", DATABASES)
def test_the_headers_of_graph_databases(name, tmp_path):
    nodes, edges = DATABASES[name]
    write(tmp_path, nodes_csv=nodes + ROWS, edges_csv=edges + "\na,KNOWS,b,2,e1\nb,OWNS,c,3,e2\n")
    graph = load_graph(tmp_path, directed=True)
    assert edges_of(graph) == {("a", "KNOWS", "b"): 2, ("b", "OWNS", "c"): 3}
    assert labels_of(graph) == {"a": "cat", "b": "dog", "c": "cat"}
    assert [e["kind"] for e in graph.target.encoders] == ["number", "list", "vector"]
    assert graph.target.encoders[1]["values"] == ["new york", "oslo"]
    assert load_graph(tmp_path, label="age").classes == ("3", "4", "9")
    write(tmp_path, nodes_csv=nodes + ROWS.replace("dog", "dog;pet"))
    assert labels_of(load_graph(tmp_path, val_share=0, test_share=0))["b"] == {"dog", "pet"}


def test_ids_of_two_spaces_are_not_mixed(tmp_path):
    write(tmp_path, edges_csv=":START_ID(Person),:END_ID(Film)\n1,1\n", labels_csv="id,label\n1,x\n2,y\n")
    with pytest.raises(InputError, match=r"two node types.*graph\.toml"):
        load_graph(tmp_path)


def test_a_header_that_names_a_column_twice(tmp_path):
    nodes = "node_id\tfeature\tlabel\n0\t0,0,1\t3\n1\t1,0,0\t2\n2\t0,1,1\t3\n"
    write(tmp_path, nodes_txt=nodes, edges_txt="node_id\tnode_id\n0\t1\n2\t1\n")
    graph = load_graph(tmp_path, directed=True)
    assert pairs_of(graph) == {("0", "1"), ("2", "1")}
    assert features_of(graph).tolist() == [[0, 0, 1], [1, 0, 0], [0, 1, 1]]


def test_a_second_label_column_is_no_feature(tmp_path, caplog):
    write(tmp_path, nodes_csv="id,label,x,id,label,x\na,p,0,a,p,1\nb,q,1,b,q,0\n", edges_csv="src,dst\na,b\n")
    assert features_of(load_graph(tmp_path)).tolist() == [[0, 1], [1, 0]]
    assert "'label' is used, and 'label.1' is not" in caplog.text


SEVERAL = {
    "spaces": "a p q\nb q\nc r p q\nd p\ne r\n",
    "commas": "a,p,q\nb,q\nc,r,p,q\nd,p\ne,r\n",
    "under two names": "node,groups\na,p,q\nb,q\nc,r,p,q\nd,p\ne,r\n",
    "padded": "a,p,q,\nb,q,,\nc,r,p,q\nd,p,,\ne,r,,\n",
    "numbered": "id,label_1,label_2,label_3\na,p,q,\nb,q,,\nc,r,p,q\nd,p,,\ne,r,,\n",
    "one name": "id,label,label,label\na,p,q,\nb,q,,\nc,r,p,q\nd,p,,\ne,r,,\n",
    "marks": "id,p,q,r\na,1,1,0\nb,0,1,0\nc,1,1,1\nd,1,0,0\ne,0,0,1\n",
}
CHAIN = "src,dst\na,b\nb,c\nc,d\nd,e\n"


@pytest.mark.parametrize("way", SEVERAL)
def test_several_labels_a_row(way, tmp_path):
    graph = load_graph(write(tmp_path, edges_csv=CHAIN, labels_txt=SEVERAL[way]))
    expected = {"a": {"p", "q"}, "b": {"q"}, "c": {"p", "q", "r"}, "d": {"p"}, "e": {"r"}}
    assert labels_of(graph) == expected
    write(tmp_path, labels_txt=SEVERAL[way].rsplit("\n", 4)[0])
    assert labels_of(load_like(Schema.of(graph), tmp_path).graph) == {"a": {"p", "q"}, "b": {"q"}}


def test_a_further_column_is_not_taken_for_labels(tmp_path):
    rows = "a,0,1\nb,1,0\nc,2,2\nd,1,2\n"
    write(tmp_path, edges_csv=CHAIN, labels_txt="Labels, 2024\nid,label,fold\n" + rows)
    assert labels_of(load_graph(tmp_path)) == {"a": "0", "b": "1", "c": "2", "d": "1"}
    for text, message in {rows: "no column 'label'", "id,label,fold\na,0,1\nb,1,0\nc,1": "cut off"}.items():
        with pytest.raises(InputError, match=message):
            load_graph(write(tmp_path, labels_txt=text))


def test_rows_that_hold_one_label(tmp_path):
    write(tmp_path, edges_csv=CHAIN, labels_txt="id,p,q\na,1,0\nb,0,1\nc,0,0\n")
    assert labels_of(load_graph(tmp_path)) == {"a": "p", "b": "q"}
    with pytest.raises(InputError, match="row 3 has 3 fields"):
        load_graph(write(tmp_path, labels_txt="a Oslo\nb Oslo\nc New York\n"))


@pytest.mark.parametrize(
    ("edges", "directed", "which"),
    [
        ([(n, "hub") for n in range(30)], True, "labelled node"),
        ([(n, end) for n in range(30) for end in (n, "hub")], True, "labelled node"),
        ([(n, n + 10) for n in range(20)], True, "node of the train split"),
        ([("hub", "other")], False, "labelled node"),
        ([("hub", n) for n in range(30)], True, None),
        ([(n, "hub") for n in range(30)], False, None),
    ],
)
def test_edges_that_reach_no_label(edges, directed, which, tmp_path, caplog):
    rows = [[n, "xy"[n % 2], ["train", "val", "test"][n // 10]] for n in range(30)]
    nodes = [["id", "label", "split"], *rows, ["hub", "", ""], ["other", "", ""]]
    folder = write(tmp_path, nodes_csv=nodes, edges_csv=[("src", "dst"), *edges])
    graph = load_graph(folder, directed=directed)
    trained = [line for line in caplog.messages if "No edge leads" in line]
    shown = CliRunner().invoke(
        app, ["inspect", str(tmp_path), "--json", f"data.directed={str(directed).lower()}"]
    )
    assert [line for line in json.loads(shown.stdout)["warnings"] if "No edge leads" in line] == trained
    assert [f"into any {which} " in line for line in trained] == [True] * bool(which)
    write_store(graph, tmp_path / "store")
    caplog.clear()
    load_graph(tmp_path / "store")
    assert caplog.messages == trained


@pytest.mark.parametrize("name", ["nodes", "edges"])
def test_too_many_columns_are_refused_before_any_row_is_parsed(name, tmp_path, monkeypatch):
    write(tmp_path, nodes_csv="id,label\n0,x\n1,y\n", edges_csv="src,dst\n0,1\n")
    write(tmp_path, **{f"{name}_csv": [[f"c{n}" for n in range(100_001)], [1] * 100_001]})
    monkeypatch.delattr(delimited, "_irregular")
    with pytest.raises(InputError, match="has 100,001 columns"):
        load_graph(tmp_path)
