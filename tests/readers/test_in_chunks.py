"""Tables are read a run at a time, onto disk if need be. Neither may change a bit of the graph."""

import json
import sys
from dataclasses import replace
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from gtrain import InputError, load_graph
from gtrain.graph.ids import Ids, IndexedIds
from gtrain.memory import arrow, limit, spill
from gtrain.readers.align import load_like
from gtrain.readers.columns import matrices
from gtrain.readers.schema import Schema
from gtrain.readers.tables import delimited, formats, records
from tests.readers.helpers import edges_of, features_of, labels_of, write

COUNT, MIB = 120, 1 << 20


@pytest.fixture
def shrink(monkeypatch):
    """Make runs a few rows long, and put every shelf on disk."""

    def shrink():
        for module in (arrow, matrices, records, formats):
            monkeypatch.setattr(module, "CHUNK_BYTES", 700)
        monkeypatch.setattr(delimited, "_BLOCK", 1500)
        monkeypatch.setattr(spill, "_SMALL", 0)
        monkeypatch.setattr(spill, "_LEAST_FILE", 1 << 16)
        monkeypatch.setattr(spill, "_is_plenty", lambda size: False)

    return shrink


def tables(words):
    rng = np.random.default_rng(0)

    def cells(make):
        return [None if rng.random() < 0.1 else make() for _ in range(COUNT)]

    nodes = {
        "id": [f"é{n * 37 % COUNT}" for n in range(COUNT)],
        "label": cells(lambda: "|".join(rng.choice(list("abcd"), 2))),
        "score": cells(rng.random),
        "price": cells(lambda: f"${rng.integers(5000):,}.50"),
        "opened": cells(lambda: f"{rng.integers(1, 29)}/{rng.integers(1, 13)}/2020"),
        "city": cells(lambda: str(rng.choice(["Lyon", "Oslo", "Bern"]))),
        "open": cells(lambda: bool(rng.random() < 0.5)),
        "tags": cells(lambda: "|".join(rng.choice(list("uvwxyz"), 2))),
        "place": cells(lambda: str(rng.random(3).round(3).tolist())),
        "about": cells(lambda: " ".join(f"w{n}" for n in rng.integers(words, size=12))),
    }
    src, dst = ([f"é{n}" for n in rng.integers(COUNT + 9, size=400)] for _ in range(2))
    edges = {"src": src, "relation": rng.choice(list("pqr"), 400), "dst": dst, "weight": rng.random(400)}
    return {"nodes": pa.table(nodes), "edges": pa.table(edges)}


def saved(frames, folder, form):
    for name, table in frames.items():
        if form == "csv":
            pyarrow.csv.write_csv(table, folder / f"{name}.csv")
        elif form == "parquet":
            pyarrow.parquet.write_table(table, folder / f"{name}.parquet", row_group_size=50)
        else:
            (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    return folder


def bits(graph):
    arrays = graph.indptr, graph.indices, graph.edge_relations, graph.edge_weights, graph.labels
    nodes = [(t.name, list(t.ids), t.encoders, t.features and t.features.is_sparse) for t in graph.node_types]
    arrays = [*arrays, *graph.splits.values(), features_of(graph)]
    return nodes, graph.relations, graph.classes, [None if a is None else a.tobytes() for a in arrays]


@pytest.mark.parametrize(("form", "words"), [("csv", 30), ("parquet", 600), ("jsonl", 600), ("frames", 30)])
def test_runs_and_disk_change_nothing(form, words, shrink, tmp_path):
    data = tables(words) if form == "frames" else saved(tables(words), tmp_path, form)
    options = {"unknown_ids": "add", "label_separator": "|"}
    whole = load_graph(data, **options)
    kinds = {encoder["kind"] for encoder in whole.target.encoders}
    assert len(kinds) == 6 and whole.target.features.is_sparse == (words == 600)
    shrink()
    assert bits(load_graph(data, **options)) == bits(whole)


def test_triples_in_runs(shrink, tmp_path):
    ends = np.random.default_rng(0).integers(60, size=(300, 2))
    rows = [["subject", "predicate", "object"], *([f"n{a}", f"r{(a + b) % 3}", f"n{b}"] for a, b in ends)]
    rows += [[f"n{n}", *rest] for n in range(40) for rest in (["rdf:type", "Person"], ["team", f"t{n % 2}"])]
    whole = load_graph(write(tmp_path, edges_csv=rows), label_predicate="team", directed=True)
    assert labels_of(whole) == {f"n{n}": f"t{n % 2}" for n in range(40)} and len(whole.node_types) == 2
    assert {(s[1], r, d[1]) for s, r, d in edges_of(whole)} == {tuple(r) for r in rows[1:] if r[1] != "team"}
    shrink()
    assert bits(load_graph(tmp_path, label_predicate="team", directed=True)) == bits(whole)


def test_new_data_in_runs(shrink):
    frames = tables(600)
    schema = Schema.of(load_graph(frames, unknown_ids="add", label_separator="|"))
    edges = frames["edges"].filter(np.array(frames["edges"]["relation"]) != "q")
    new = {"nodes": frames["nodes"][::-1], "edges": edges}
    whole = load_like(schema, new).graph
    built = replace(whole, options={"hops": 1})  # which is taken apart, and built again
    shrink()
    assert bits(load_like(schema, new).graph) == bits(whole) == bits(load_like(schema, built).graph)


@pytest.mark.parametrize("form", ["csv", "parquet", "jsonl"])
@pytest.mark.parametrize(
    ("table", "column", "cell"),
    [("nodes", "price", "dear"), ("nodes", "place", "[1.5]"), ("nodes", "id", "é0"), ("edges", "dst", None)],
)
def test_an_error_in_a_late_run_names_its_row(form, table, column, cell, shrink, tmp_path):
    frames = tables(30)
    cells = frames[table].to_pydict()
    cells[column][109] = cell
    saved(frames | {table: pa.table(cells)}, tmp_path, form)
    shrink()
    with pytest.raises(InputError, match=f"{table}.{form}, row {110 + (form == 'csv')}, column '{column}'"):
        load_graph(tmp_path, unknown_ids="add", columns={"place": "vector"})


def test_weights_keep_the_decimal_mark_of_earlier_runs(shrink, tmp_path):
    rows = "".join(f"a;b{n};{'1,250' if n else '0,5'}\n" for n in range(400))
    write(tmp_path, edges_csv=f"src;dst;weight\n{rows}", labels_csv="id,label\nb1,x\nb2,y\n")
    shrink()
    assert set(edges_of(load_graph(tmp_path)).values()) == {0.5, 1.25}


@pytest.mark.parametrize(("separator", "early"), [("\t", "1.250"), ("\t", "1.000"), (",", '"1,250"')])
def test_a_late_weight_cannot_change_the_decimal_mark(separator, early, shrink, tmp_path):
    rows = [["src", "dst", "weight"], *(["a", f"b{n}", early] for n in range(400)), ["a", "b0", '"0,5"']]
    edges = "".join(separator.join(row) + "\n" for row in rows)
    write(tmp_path, edges_csv=edges, labels_csv="id,label\nb1,x\nb2,y\n")
    shrink()
    with pytest.raises(InputError, match=r"row 402.*no number with a decimal point"):
        load_graph(tmp_path)
    assert len(set(edges_of(load_graph(tmp_path, decimal="comma")).values())) == 2


def test_a_late_weight_cannot_change_the_unit(shrink, tmp_path):
    weights = ["2 kg", *["3"] * 399, "500 g"]
    edges = "src,dst,weight\n" + "".join(f"a,b{n},{weight}\n" for n, weight in enumerate(weights))
    write(tmp_path, edges_csv=edges, labels_csv="id,label\nb1,x\nb2,y\n")
    shrink()
    with pytest.raises(InputError, match=r"row 402.*another unit"):
        load_graph(tmp_path)


@pytest.mark.parametrize("trained_sparse", [True, False])
def test_new_features_have_the_trained_precision_however_full_they_are(trained_sparse):
    full, empty = np.full((20, 300), 0.1, np.float32), np.eye(20, 300, dtype=np.float32) / 10
    trained, new = (empty, full) if trained_sparse else (full, empty)
    data = {"edge_index": [[0], [1]], "y": np.arange(20) % 2}
    schema = Schema.of(load_graph(data | {"x": trained}, feature_precision="fp16"))
    found = features_of(load_like(schema, data | {"x": new}).graph)
    np.testing.assert_array_equal(found, new if trained_sparse else new.astype(np.float16))


def test_a_late_line_may_bring_a_field_or_a_list(shrink, tmp_path):
    lines = [{"id": n, "label": n % 2, "tag": "a"} for n in range(COUNT)]
    lines[-1] |= {"tag": ["a", "b"], "late": "x"}
    write(tmp_path, nodes_jsonl="\n".join(map(json.dumps, lines)), edges_csv="src,dst\n0,1\n")
    shrink()
    np.testing.assert_allclose(features_of(load_graph(tmp_path))[-2:], [[1, 0, 0], [0.5**0.5, 0.5**0.5, 1]])


@pytest.mark.parametrize(
    "cells",
    [
        pa.array([True, None, False]),
        pa.array([1.5, None, 2], pa.float32()),
        pa.array([date(2020, 1, 2), None]),
        pa.array([Decimal("1.25"), None]),
        pa.array(["", None, "né"], pa.large_string()),
        pa.array([["a", None], None, []], pa.large_list(pa.large_string())),
        pa.array([[{"a": 1}], None], pa.large_list(pa.struct({"a": pa.int8()}))),
        pa.array([[], None], pa.large_list(pa.null())),
    ],
    ids=lambda cells: str(cells.type),
)
def test_runs_join_as_arrow_joins_them(cells):
    whole = pa.concat_arrays([cells] * 11)
    (joined,) = arrow.joined([whole[start:stop]] for start, stop in [(0, 0), (0, 3), (3, 14), (14, 99)])
    joined.validate(full=True)
    assert joined.equals(whole)


def test_ids_are_found_as_in_a_dict(shrink):
    shrink()
    rng, ids, known = np.random.default_rng(0), IndexedIds(), {}
    for _ in range(30):
        texts = ["é" * (n % 4) + str(n or "") for n in rng.integers(3000, size=100)]
        assert ids.add(Ids.of(texts).arrow).tolist() == [known.setdefault(t, len(known)) for t in texts]
    asked = [None, "", *map(str, range(3000))]
    assert Ids.of(list(known) * 2).find(pa.array(asked)).tolist() == [known.get(t, -1) for t in asked]


@pytest.mark.skipif(sys.platform != "linux", reason="private memory is read from /proc")
def test_columns_past_the_bound_take_no_private_memory():
    run = pa.array(["x" * 1000] * 1000, pa.large_string())
    with limit.bounded((before := limit.used()) + 50 * MIB):
        (column,) = arrow.joined([run] for _ in range(100))
        arrow.release()
        assert column.nbytes > 95 * MIB and limit.used() - before < 40 * MIB


def test_json_that_must_be_read_whole_is_refused_with_the_amount(tmp_path, monkeypatch):
    write(
        tmp_path, edges_json=json.dumps([{"src": "a", "dst": "b"}] * 1000), labels_csv="id,label\na,x\nb,y\n"
    )
    monkeypatch.setattr(records, "_OBJECT_BYTES", 10_000)
    with limit.bounded(limit.used() + 100 * MIB), pytest.raises(InputError, match=r"edges.json.*memory=\d"):
        load_graph(tmp_path)
