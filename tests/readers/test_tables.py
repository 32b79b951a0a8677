"""Node and edge tables, as people save them."""

import gzip
import io
import json

import networkx
import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

from gtrain import InputError, load_graph
from gtrain.readers.tables import delimited
from gtrain.readers.tables.numbering import read_ids
from tests.readers.helpers import (
    EDGES,
    NODES,
    as_csv,
    edges_of,
    features_of,
    labels_of,
    pairs_of,
    splits_of,
    told,
    write,
)

pd = pytest.importorskip("pandas")


@pytest.fixture
def clean(tmp_path):
    return load_graph(write(tmp_path / "clean", nodes_csv=NODES, edges_csv=EDGES), directed=True)


def frame(rows):
    return pd.read_csv(io.StringIO(as_csv(rows)))


def saved(method, **options):
    def save(rows):
        getattr(frame(rows), method)(file := io.BytesIO(), index=False, **options)
        return file.getvalue()

    return save


def test_two_tables_need_nothing_more(clean):
    assert edges_of(clean) == {(src, "edge", dst): float(weight) for src, dst, weight in EDGES[1:]}
    assert labels_of(clean) == {row[0]: row[1] for row in NODES[1:]}
    assert splits_of(clean)["val"] == {"s6", "s7", "s8"}
    assert [(e["column"], e["kind"]) for e in clean.target.encoders] == [
        ("revenue", "number"),
        ("city", "category"),
        ("opened", "date"),
    ]


SAVED = {
    "semicolons": ("csv", lambda rows: as_csv(rows, ";")),
    "decimal commas": ("csv", lambda rows: as_csv(rows, ";").replace(".", ",")),
    "tabs": ("tsv", lambda rows: as_csv(rows, "\t")),
    "spaces": ("txt", lambda rows: "".join("   ".join(row) + "\n" for row in rows)),
    "gzip": ("csv.gz", lambda rows: gzip.compress(as_csv(rows).encode())),
    "BOM": ("csv", lambda rows: as_csv(rows).encode("utf-8-sig")),
    "UTF-16": ("txt", lambda rows: as_csv(rows, "\t", "\r\n").encode("utf-16")),
    "Windows-1252": ("csv", lambda rows: as_csv(rows, end="\r\n").encode("cp1252")),
    "blank rows": ("csv", lambda rows: as_csv([[], *rows[:3], [], [""] * len(rows[0]), *rows[3:], []])),
    "title": ("csv", lambda rows: "Shops, as of March\n\n" + as_csv(rows)),
    "comments": ("csv", lambda rows: "# made by hand\n" + as_csv(rows)),
    "stray spaces": ("csv", lambda rows: as_csv([[f" {cell} " for cell in row] for row in rows])),
    "letter case": (
        "csv",
        lambda rows: as_csv([map(str.upper, rows[0]), *rows[1:]]).replace("train", "Train"),
    ),
    "decomposed accents": ("csv", lambda rows: as_csv(rows).replace("é", "e\u0301")),
    "pandas index": ("csv", lambda rows: frame(rows).to_csv()),
    "Parquet": ("parquet", saved("to_parquet")),
    "xlsx": ("xlsx", saved("to_excel", startrow=2, startcol=1)),
    "JSON Lines": ("jsonl", lambda rows: frame(rows).to_json(orient="records", lines=True)),
}


@pytest.mark.parametrize("way", SAVED)
def test_each_way_of_saving_reads_the_same(way, clean, tmp_path):
    suffix, save = SAVED[way]
    if suffix == "xlsx":
        pytest.importorskip("openpyxl")
    for name, rows in {"nodes": NODES, "edges": EDGES}.items():
        content = save(rows)
        (tmp_path / f"{name}.{suffix}").write_bytes(content.encode() if isinstance(content, str) else content)
    assert told(load_graph(tmp_path, directed=True)) == told(clean)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_frames(library, clean):
    module = pytest.importorskip(library)
    convert = pa.Table.from_pandas if module is pa else module.DataFrame
    graph = load_graph({"nodes": convert(frame(NODES)), "edges": convert(frame(EDGES))}, directed=True)
    assert told(graph) == told(clean)


def test_sheets_of_one_workbook(clean, tmp_path):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(tmp_path / "shops.xlsx") as book:
        frame(EDGES).to_excel(book, sheet_name="Edges", index=False)
        frame(NODES).to_excel(book, sheet_name="Nodes", index=False)
    assert told(load_graph(tmp_path / "shops.xlsx", directed=True)) == told(clean)


def test_blocks_and_batches_change_nothing(tmp_path, monkeypatch):
    rows = [["src", "relation", "dst"], *([f"n{n % 17}", f"r{n % 3}", f"a\nb{n % 29}"] for n in range(200))]
    write(tmp_path, edges_csv=rows, labels_csv="id,label\nn1,a\nn2,b\n")
    whole = load_graph(tmp_path, directed=True)
    monkeypatch.setattr(delimited, "_BLOCK", 100)
    assert set(edges_of(whole)) == set(map(tuple, rows[1:]))
    assert told(load_graph(tmp_path, directed=True)) == told(whole)


def test_a_row_of_totals_is_no_node(clean, tmp_path):
    total = ["Total", "", "", sum(float(row[3]) for row in NODES[1:]), "", ""]
    write(tmp_path, nodes_csv=[*NODES, total], edges_csv=EDGES)
    assert told(load_graph(tmp_path, directed=True)) == told(clean)


@pytest.mark.parametrize(
    "text",
    [
        "to,from\n2,1\n3,1\n",
        "Source,Target\n1,2\n1,3\n",
        "u,v\n1,2\n1,3\n",
        "1 2\n1 3\n",
        "a,b\n1.0,2\n1,3.0\n",
    ],
)
def test_the_ends_of_edges_are_recognised(text, tmp_path):
    write(tmp_path, nodes_csv="id,label\n1,a\n2,b\n3,a\n", edges_txt=text)
    assert pairs_of(load_graph(tmp_path, directed=True)) == {("1", "2"), ("1", "3")}


def test_files_and_columns_by_other_names(tmp_path):
    write(tmp_path, a_csv="kind,key\nx,p\ny,q\n", b_csv="when,right,left\n5,p,q\n")
    names = {"id": "key", "label": "kind", "src": "left", "dst": "right"}
    graph = load_graph(nodes=tmp_path / "a.csv", edges=tmp_path / "b.csv", directed=True, **names)
    assert (pairs_of(graph), labels_of(graph)) == ({("q", "p")}, {"p": "x", "q": "y"})


IDS = ["007", "7", "NA", "nan", "9007199254740992", "9007199254740993", "18446744073709551615"]


def test_ids_come_back_as_typed(tmp_path):
    labels = [
        ["id", "label"],
        *([IDS[n], label] for n, label in zip([6, 2, 0, 4, 1, 5, 3], "ab ba a", strict=True)),
    ]
    ring = [(IDS[n - 1], IDS[n]) for n in range(7)]
    write(
        tmp_path,
        nodes_csv=[[name] for name in ["id", *IDS]],
        edges_csv=[["src", "dst"], *ring],
        labels_csv=labels,
    )
    graph = load_graph(tmp_path, directed=True)
    assert list(graph.target.ids) == IDS
    assert pairs_of(graph) == set(ring)
    assert labels_of(graph) == {name: label for name, label in labels[1:] if label.strip()}
    assert graph.labelled.sum() == 5
    assert read_ids(write(tmp_path, asked_txt="7\nNA\n007\n7\n") / "asked.txt", graph).tolist() == [
        1,
        2,
        0,
        1,
    ]
    with pytest.raises(InputError, match=r"row 3.*'ghost'"):
        read_ids(write(tmp_path, asked_txt="id\n7\nghost\n") / "asked.txt", graph)


def test_one_long_id_costs_only_its_own_bytes(tmp_path):
    names = ["x" * 1_000_000, *map(str, range(2000))]
    write(tmp_path, nodes_csv=[["id", "label"], *([name, n % 2] for n, name in enumerate(names))])
    ids = load_graph(write(tmp_path, edges_csv=[["src", "dst"], names[:2]])).target.ids
    assert ids[0] == names[0]
    assert ids.arrow.nbytes < 1_030_000


def test_unknown_ids(tmp_path):
    write(tmp_path, nodes_csv=NODES, edges_csv=[*EDGES[:3], [], ["s1", "ghost", "1"]])
    with pytest.raises(InputError, match=r"edges\.csv, row 5.*'ghost'.*data\.unknown_ids"):
        load_graph(tmp_path)
    dropped, added = (load_graph(tmp_path, unknown_ids=way, directed=True) for way in ("drop", "add"))
    assert (dropped.num_nodes, dropped.num_edges) == (12, 2)
    assert pairs_of(added) == pairs_of(dropped) | {("s1", "ghost")}
    assert added.labelled.tolist() == [True] * 12 + [False]
    assert np.isfinite(features_of(added)).all()


def changed(rows, row, column, value):
    return [
        [value if (r, c) == (row, column) else cell for c, cell in enumerate(cells)]
        for r, cells in enumerate(rows)
    ]


BAD = {
    r"nodes\.csv, row 5.*'s1'.*row 3": {"nodes_csv": changed(NODES, 4, 0, "s1")},
    r"nodes\.csv, row 4.*'revenue': 'inf'": {"nodes_csv": changed(NODES, 3, 3, "inf")},
    r"nodes\.csv, row 2.*'tarin' is no split": {"nodes_csv": changed(NODES, 1, 2, "tarin")},
    r"edges\.csv, row 3.*'-1' is no weight": {"edges_csv": changed(EDGES, 2, 2, "-1")},
    r"edges\.csv, row 3.*empty cell": {"edges_csv": changed(EDGES, 2, 1, "")},
    r"test\.txt, row 2: 's0' is in both the train and the test": {"test_txt": "s11\ns0\n"},
    r"labels\.csv, row 4.*not the only label of 's0'": {"labels_csv": "id,label\ns0,a\ns1,b\ns0,b\n"},
    r"nodes\.csv.*only one class, 'books'": {"nodes_csv": as_csv(NODES).replace("café", "books")},
    r"nodes\.csv.*an id or a measurement": {
        "nodes_csv": [["id", "label"], *([r[0], "x" + r[0]] for r in NODES[1:])]
    },
    r"no column 'label'.*'kind'": {"nodes_csv": changed(NODES, 0, 1, "kind")},
    r"nodes\.csv is empty": {"nodes_csv": ""},
    r"edges\.csv has no rows": {"edges_csv": EDGES[:1]},
    r"nodes\.csv, row 13 has 4 fields.*cut off": {"nodes_csv": as_csv(NODES)[:-18]},
    r"edges\.csv, row 14 has a quote": {"edges_csv": as_csv(EDGES) + 's1,"s2'},
    r"edges\.csv is cut off": {"edges_csv": gzip.compress(as_csv(EDGES).encode())[:-12]},
    r"nodes\.csv is cut off": {"nodes_csv": b"PAR1 and no more"},
    r"'1\.234' can be read two ways": {"edges_csv": "src;dst;weight\ns1;s2;1.234\n"},
    r"both edges\.csv and edges\.tsv": {"edges_tsv": "s1\ts2\n"},
    r"columns wide; gtrain takes at most": {"features_json": '{"s1": [99999999999]}'},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_its_cause(message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_graph(write(tmp_path, **{"nodes_csv": NODES, "edges_csv": EDGES} | BAD[message]))


def test_a_field_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "LONGEST_FIELD", 50)
    with pytest.raises(InputError, match="row 4 has a field of over 50"):
        load_graph(write(tmp_path, nodes_csv=changed(NODES, 3, 4, "x" * 51), edges_csv=EDGES))


def test_names_that_look_alike_draw_a_warning(tmp_path, caplog):
    rows = [["src", "relation", "dst"], ["s1", "near", "s2"], ["s2", "Near", "s3"]]
    load_graph(write(tmp_path, nodes_csv=changed(NODES, 2, 1, "Books"), edges_csv=rows))
    assert "two classes" in caplog.text and "two relations" in caplog.text


def test_labels_and_splits_from_files(tmp_path):
    write(
        tmp_path,
        edges_csv=EDGES,
        train_csv="id,label\ns0,1.0\ns1,10\ns2,2\n",
        val_txt="s3\t2\n",
        test_txt="s4\t1\n",
    )
    graph = load_graph(tmp_path)
    assert graph.classes == ("1", "2", "10")
    assert splits_of(graph) == {"train": {"s0", "s1", "s2"}, "val": {"s3"}, "test": {"s4"}}
    assert graph.num_nodes == 12 and graph.target.features is None


def test_na_is_a_gap_among_numbers_and_a_class_among_names(tmp_path, caplog):
    write(tmp_path, nodes_csv="id,label,region\na,0,EU\nb,NA,NA\nc,1,SA\n", edges_csv="src,dst\na,b\n")
    assert labels_of(load_graph(tmp_path)) == {"a": "0", "c": "1"}
    assert load_graph(tmp_path, label="region").classes == ("EU", "NA", "SA")
    assert "data.unlabelled=NA" in caplog.text


def test_masks_give_the_split_and_are_no_features(tmp_path):
    rows = "id,label,train_mask,val_mask,test_mask\na,x,True,False,False\nb,y,False,True,False\nc,y,0,0,1\n"
    graph = load_graph(write(tmp_path, nodes_csv=rows, edges_csv="src,dst\na,b\n"))
    assert splits_of(graph) == {"train": {"a"}, "val": {"b"}, "test": {"c"}}
    assert graph.target.features is None


def test_split_by_time(tmp_path):
    write(tmp_path, nodes_csv=[NODES[0], *reversed(NODES[1:])], edges_csv=EDGES)
    splits = splits_of(load_graph(tmp_path, split_time="opened", val_share=0.25, test_share=0.17))
    assert (splits["val"], splits["test"]) == ({"s7", "s8", "s9"}, {"s10", "s11"})


def test_several_labels_a_node(tmp_path):
    write(tmp_path, nodes_csv="id,label\na,x|y\nb,y\nc,\nd,?\n", edges_csv="src,dst\na,b\n")
    assert labels_of(load_graph(tmp_path, label_separator="|", unlabelled="?")) == {
        "a": {"x", "y"},
        "b": {"y"},
    }


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.json", "x.txt"])
def test_features_from_a_file(name, tmp_path):
    x = np.array([[0, 1, 1], [1, 0, 0], [0, 0, 0]], np.float32)
    write(tmp_path, nodes_csv="id,label\nc,1\na,2\nb,1\n", edges_csv="src,dst\na,b\n")
    write(tmp_path, x_json=json.dumps({"a": [0], "c": [2, 1, 2]}))
    np.save(tmp_path / "x.npy", x)
    np.savetxt(tmp_path / "x.txt", x)
    scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.csr_array(x))
    assert features_of(load_graph(tmp_path, feature_file=name)).tolist() == x.tolist()


def test_a_feature_table_is_joined_by_id(clean, tmp_path):
    more = [[row[0], *row[3:]] for row in (NODES[0], *reversed(NODES[1:]))]
    write(tmp_path, nodes_csv=[row[:3] for row in NODES], edges_csv=EDGES, features_csv=more)
    assert told(load_graph(tmp_path, directed=True)) == told(clean)


def test_networkx():
    club = networkx.karate_club_graph()
    graph = load_graph(club, label="club", directed=True)
    weights = networkx.to_numpy_array(club)
    assert edges_of(graph) == {(str(a), "edge", str(b)): weights[a, b] for a, b in np.argwhere(weights)}
    assert labels_of(graph) == {str(node): name for node, name in club.nodes(data="club")}
    arrows = networkx.DiGraph([("a", "b")])
    networkx.set_node_attributes(
        arrows, {"a": {"label": 0, "x": np.array([0.5, 2])}, "b": {"label": 1, "x": [3, 1]}}
    )
    graph = load_graph(arrows, directed=True)
    assert (pairs_of(graph), features_of(graph).tolist()) == ({("a", "b")}, [[0.5, 2], [3, 1]])
