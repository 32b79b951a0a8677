"""Several node types from a graph.toml, and knowledge graphs."""

import pyarrow as pa
import pytest

from gtrain import InputError, load_graph
from tests.readers.helpers import edges_of, labels_of, node_names, told, write

URI = "http://example.org/a#b"
TOML = """
target = "user"
[nodes.user]
file = "users.csv"
id = "name"
label = "kind"
features = { age = "number" }
[[edges]]
file = "visits.csv"
relation_column = "how"
src = { type = "user", column = "who" }
dst = { type = "page", column = "what" }
[[edges]]
file = "links.csv"
relation = "to"
src = { type = "page", column = "a" }
dst = { type = "page", column = "b" }
"""
FILES = {
    "users_csv": "name,kind,age,shoe\n0,x,30,1\n1,y,40,2\n",
    "visits_csv": f"what,how,who\n0,type,0\n0,to,1\n1,a.b,0\n1,{URI},0\n",
    "links_csv": "a,b\n0,1\n",
}


def test_names_stay_apart(tmp_path):
    graph = load_graph(write(tmp_path, graph_toml=TOML, **FILES), directed=True)
    users, pages = [("user", "0"), ("user", "1")], [("page", "0"), ("page", "1")]
    assert node_names(graph) == users + pages
    assert set(edges_of(graph)) == {
        (users[0], "type", pages[0]),
        (users[1], "to", pages[0]),
        (users[0], "a.b", pages[1]),
        (users[0], URI, pages[1]),
        (pages[0], "to", pages[1]),
    }
    assert [relation.name for relation in graph.relations].count("to") == 2
    assert [t.features and t.features.width for t in graph.node_types] == [1, None]
    assert graph.loop_degrees[0][3] == 3  # itself, page 0, and user 0 once for two relations


def test_a_dict_of_frames_is_a_graph_toml(tmp_path):
    write(tmp_path, **FILES)
    ends = {"src": {"type": "user", "column": "who"}, "dst": {"type": "page", "column": "what"}}
    described = {
        "nodes": {"user": {"file": tmp_path / "users.csv", "id": "name", "label": "kind"}},
        "edges": [{"file": pa.table({"who": [1], "what": ["p"]}), "relation": "saw", **ends}],
    }
    assert set(edges_of(load_graph(described))) == {
        (("user", "1"), "saw", ("page", "p")),
        (("page", "p"), "~saw", ("user", "1")),
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('label = "kind"', 'lable = "kind"', "Did you mean 'nodes.TYPE.label'"),
        ('target = "user"', 'target = "users"', "Did you mean 'user'"),
        ('"links.csv"', '"gone.csv"', r"gone\.csv is not a file"),
        ('column = "who"', 'column = "whom"', "no column 'whom'"),
        ("[nodes.user]", "[nodes.user", r"graph\.toml.*line 3"),
    ],
)
def test_mistakes_in_a_graph_toml(old, new, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_graph(write(tmp_path, graph_toml=TOML.replace(old, new), **FILES))


TURTLE = """
@prefix : <http://e.org/> .
:ann a :Person ; :team :red ; :knows :bob ; :name "Ann" .
:bob a :Person ; :team :blue ; :wrote [ :title "ann" ] .
:cy a :Person ; :knows :ann .
:red :member :ann . :blue :member :bob .
"""


def test_labels_from_a_predicate_leave_the_graph(tmp_path, caplog):
    pytest.importorskip("pyoxigraph")
    file = write(tmp_path, people_ttl=TURTLE) / "people.ttl"
    load_graph(file, label_predicate="team")
    assert "data.drop_relations=member" in caplog.text
    graph = load_graph(file, label_predicate="team", drop_relations="member")
    assert labels_of(graph) == {
        "http://e.org/ann": "http://e.org/red",
        "http://e.org/bob": "http://e.org/blue",
    }
    assert [(t.name, t.count) for t in graph.node_types] == [
        ("http://e.org/Person", 3),
        ("entity", 2),
        ("literal", 2),
    ]
    assert {r.name.rpartition("/")[2] for r in graph.relations} == {
        "22-rdf-syntax-ns#type",
        "knows",
        "name",
        "wrote",
        "title",
    }
    assert told(load_graph(file, label_predicate="team", drop_relations="member", target="Person")) == told(
        graph
    )


def test_n_triples_equal_a_table_of_triples(tmp_path):
    pytest.importorskip("pyoxigraph")
    triples = [[f"http://e.org/{name}" for name in row] for row in ("apb", "bqc", "cpa", "aqd")]
    labels = "thing\tlabel_kind\nhttp://e.org/a\tx\nhttp://e.org/b\ty\n"
    text = "".join(" ".join(f"<{term}>" for term in row) + " .\n" for row in triples)
    graph = load_graph(write(tmp_path / "rdf", kg_nt=text, labels_tsv=labels), directed=True)
    assert set(edges_of(graph)) == set(map(tuple, triples))
    table = write(tmp_path / "table", triples_csv=triples, labels_tsv=labels)
    assert told(load_graph(table, directed=True)) == told(graph)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TURTLE, {}, "no labels"),
        (TURTLE, {"label_predicate": "teem"}, "Unknown relation 'teem'"),
        (TURTLE, {"label_predicate": "team", "target": "Persons"}, "Did you mean 'Person'"),
        (TURTLE[:-12], {"label_predicate": "team"}, r"kg\.ttl is no valid.*line 6"),
    ],
)
def test_mistakes_with_rdf(text, options, message, tmp_path):
    pytest.importorskip("pyoxigraph")
    with pytest.raises(InputError, match=message):
        load_graph(write(tmp_path, kg_ttl=text), **options)
