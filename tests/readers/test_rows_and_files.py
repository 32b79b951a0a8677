"""Which rows are data, which column is which, and which files are named as unused."""

import numpy as np
import pyarrow as pa
import pytest

from gtrain import InputError, load_graph
from gtrain.readers.align import load_like
from gtrain.readers.schema import Schema
from tests.readers.helpers import as_csv, features_of, labels_of, pairs_of, told, write

pd = pytest.importorskip("pandas")

N = 30
X = pd.DataFrame(np.random.default_rng(0).normal(size=(N, 3)).round(3), columns=list("pqr"))
RING = [[n, (n + 1) % N] for n in range(N)]
PAIRS = {(str(a), str(b)) for a, b in RING}
ROWS = as_csv([n, "ab"[n % 2]] for n in range(N))
NODES, EDGES = "id,label\n" + ROWS, "src,dst\n" + as_csv(RING)


def shop(folder, **files):
    return write(folder, **{"nodes_csv": NODES, "edges_csv": EDGES} | files)


@pytest.mark.parametrize("form", ["csv", "pandas", "arrow"])
def test_later_feature_columns_are_matched_by_name(form, tmp_path, caplog):
    def data(frame):
        if form == "csv":
            return shop(tmp_path, features_csv=frame.to_csv(index=False))
        x = frame if form == "pandas" else pa.table(frame)
        return {"edge_index": np.array(RING).T, "x": x, "y": np.arange(N) % 2}

    Schema.of(load_graph(data(X))).save(tmp_path / "runs")
    schema = Schema.load(tmp_path / "runs")
    for later in (X[list("rqp")], X.assign(s=0.5)[list("sqrp")].rename(columns=str.upper)):
        np.testing.assert_allclose(features_of(load_like(schema, data(later)).graph), X, atol=1e-6)
    assert not caplog.text
    load_like(schema, data(X.set_axis(list("abc"), axis=1)))
    assert "by position" in caplog.text
    with pytest.raises(InputError, match="Name them as in training"):
        load_like(schema, data(X.set_axis(list("qps"), axis=1)))
    with pytest.raises(InputError, match="encoded in another way"):
        load_like(schema, load_graph(data(X[list("rqp")])))


@pytest.mark.parametrize("index", [None, "Unnamed: 0"])
@pytest.mark.parametrize("with_ids", [False, True])
def test_the_index_of_a_feature_file_is_no_feature(index, with_ids, tmp_path):
    ids = [f"n{n}" for n in range(N)]
    write(
        tmp_path, nodes_csv=[["id", "label"], *zip(ids, "ab" * N, strict=False)], edges_csv="src,dst\nn0,n1\n"
    )
    frame = X.assign(id=ids) if with_ids else X
    clean = load_graph(write(tmp_path, features_csv=frame.to_csv(index=False)))
    graph = load_graph(write(tmp_path, features_csv=frame.to_csv(index_label=index)))
    assert told(graph) == told(clean)
    assert (features_of(load_like(Schema.of(graph), tmp_path).graph) == features_of(clean)).all()


@pytest.mark.parametrize("first", [(1, 2, 3), (2, 1, 5), (6, 2, 4), (0, 1, 2)])
@pytest.mark.parametrize("listed", ["nodes_csv", "labels_csv"])
def test_column_numbers_are_not_looked_for_in_the_first_row(first, listed, tmp_path, caplog):
    write(tmp_path, edges_csv=[first, *([*pair, 7] for pair in RING[2:])], **{listed: NODES})
    graph = load_graph(tmp_path, src=1, dst=2, weight=3, directed=True)
    assert pairs_of(graph) == {(str(a), str(b)) for a, b in [first[:2], *RING[2:]]}
    assert ("data.header=true" in caplog.text) == (first == (0, 1, 2))


def test_column_numbers_of_a_node_table(tmp_path):
    shop(tmp_path, nodes_csv=[[(n + 1) % N, 2 + n % 2] for n in range(N)])
    assert labels_of(load_graph(tmp_path, id=1, label=2))["1"] == "2"


@pytest.mark.parametrize("keys", [{"header": True}, {"src": "0", "dst": "1"}])
def test_edges_that_look_like_the_default_header_of_pandas(keys, tmp_path):
    shop(tmp_path, edges_csv=pd.DataFrame([*RING, [1, 0]]).to_csv(index=False))
    assert pairs_of(load_graph(tmp_path, directed=True, **keys)) == {*PAIRS, ("1", "0")}


NO_DATA = {
    "another edge header": {"edges_csv": EDGES.replace("\n7,", "\nSource,Target\n7,")},
    "another label header": {"labels_csv": NODES.replace("\n7,", "\nnode,class\n7,")},
    "sqlcmd": {
        "labels_csv": f"id,label\n--,-----\n{ROWS}\n(30 rows affected)\n",
        "edges_csv": EDGES.replace("\n", "\n-----------,-----------\n", 1),
    },
    "psql": {"edges_csv": EDGES + "(30 rows)\n"},
    "a total": {"labels_csv": NODES + "Total,30\n"},
}


@pytest.mark.parametrize("way", NO_DATA)
def test_lines_that_are_no_data(way, tmp_path):
    clean = load_graph(write(tmp_path, labels_csv=NODES, edges_csv=EDGES))
    assert told(load_graph(write(tmp_path, **NO_DATA[way]))) == told(clean)


def test_words_of_a_header_may_be_nodes(tmp_path):
    write(tmp_path, labels_csv="id,label\nhead,a\ntail,b\n", edges_csv="src,dst\nhead,tail\nneck,head\n")
    assert pairs_of(load_graph(tmp_path, directed=True)) == {("head", "tail"), ("neck", "head")}


@pytest.mark.parametrize(
    ("edges", "warning"),
    [
        ([[N, N], *RING], "may count the nodes and edges"),
        (EDGES + "u,v\n0,7\n", "but for 'u', 'v'"),
        (
            [["src", "dst", "type"], *([*pair, x] for pair, x in zip(RING, X.p, strict=True))],
            "relation_column",
        ),
    ],
)
def test_doubtful_edges_get_a_warning(edges, warning, tmp_path, caplog):
    load_graph(write(tmp_path, labels_csv=NODES, edges_csv=edges))
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (np.array(RING).T.tolist(), "Transpose it"),
        (pd.DataFrame(np.roll(np.eye(N), 1, 1) > 0).to_csv(), "is an adjacency matrix"),
        (EDGES + "target,source\n7,0\n", "in another order"),
    ],
    ids=["two rows", "true and false", "swapped header"],
)
def test_edges_of_another_shape_are_refused(edges, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_graph(shop(tmp_path, edges_csv=edges))


def test_header_files_of_neo4j(tmp_path):
    write(tmp_path, nodes_header_csv=":ID,:LABEL\n", nodes_csv=ROWS)
    write(tmp_path, edges_header_csv=":START_ID,:END_ID\n", edges_csv=RING)
    graph = load_graph(tmp_path, nodes="nodes*.csv", edges="edges*.csv", directed=True)
    assert pairs_of(graph) == PAIRS and len(labels_of(graph)) == N


@pytest.mark.parametrize("version", [114, 117, 118])
def test_stata_is_called_by_its_name(version, tmp_path):
    X.to_stata(shop(tmp_path) / "e.dta", version=version)
    with pytest.raises(InputError, match=r"e\.dta is a Stata file"):
        load_graph(tmp_path, edges="e.dta")


def test_tables_named_like_documents_are_named(tmp_path, caplog):
    load_graph(shop(tmp_path, RELEASE_v1_txt="?", LICENSE_txt="?", CITATION_cff="?"))
    assert not caplog.text
    names = ["citations.csv", "citation_edges.txt", "release_edges.csv", "license_types.csv"]
    load_graph(write(tmp_path, **{name.replace(".", "_"): EDGES for name in names}))
    assert all(name in caplog.text for name in names)


def test_no_advice_leaks_labels_or_takes_edges_for_a_split(tmp_path, caplog):
    names = ["labels.npy", "y.npy", "train_mask.npy", "test_edges.csv", "edge_classes.csv"]
    load_graph(shop(tmp_path, **{name.replace(".", "_"): EDGES for name in names}))
    assert all(name in caplog.text for name in names)
    assert not any(f"data.{key}=" in caplog.text for key in ("feature_file", "test", "labels"))


def test_a_subfolder_of_parts_is_named(tmp_path, caplog):
    write(write(tmp_path, nodes_csv=NODES) / "edges", a_csv=EDGES)
    write(tmp_path / "edges" / "y2023", b_csv="src,dst\n0,7\n")
    load_graph(tmp_path)
    assert "'y2023'. The pattern 'edges/**/*.csv'" in caplog.text
    assert pairs_of(load_graph(tmp_path, edges="edges/**/*.csv", directed=True)) == {*PAIRS, ("0", "7")}


def test_other_sheets_are_named(tmp_path, caplog):
    pytest.importorskip("openpyxl")
    edges = pd.DataFrame(RING, columns=["src", "dst"])

    def book(first):
        with pd.ExcelWriter(write(tmp_path, nodes_csv=NODES) / "edges.xlsx") as sheets:
            first.to_excel(sheets, sheet_name="Front", index=False)
            edges.to_excel(sheets, sheet_name="February", index=False)
        return tmp_path

    load_graph(book(edges[:5]))
    assert "edges.xlsx#February" in caplog.text
    with pytest.raises(InputError, match=r"edges\.xlsx#February"):
        load_graph(book(pd.DataFrame({"about": ["made by", "on"], "text": ["us", "Monday"]})))
    assert pairs_of(load_graph(tmp_path, edges="edges.xlsx#February", directed=True)) == PAIRS


def test_a_second_cites_file_is_named(tmp_path, caplog):
    write(tmp_path, a_content="a1\t0\tAI\na2\t1\tML\n", a_cites="a1\ta2\n", b_cites="a2\ta1\n")
    load_graph(tmp_path)
    assert "'b.cites'" in caplog.text
    assert len(pairs_of(load_graph(tmp_path, nodes="*.content", directed=True))) == 2
