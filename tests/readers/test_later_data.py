"""Later data is read as the training data was: nothing is worked out from its values again."""

import json
import shutil
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest

import gtrain
from gtrain import InputError, load_graph
from gtrain.graph.store import write_store
from gtrain.readers.align import load_like
from gtrain.readers.schema import Schema
from tests.readers.helpers import as_csv, edges_of, features_of, labels_of, pairs_of, write

FILES = {"nodes_csv": "id,label\na,x\nb,y\n", "edges_csv": "src,dst\na,b\n"}


def trained_on(tmp_path, files, through_store=False, **keys):
    """Return the graph, and its schema as a run keeps it."""
    graph = load_graph(write(tmp_path / "old", **FILES | files), **keys)
    if through_store:
        write_store(graph, tmp_path / "store")
        graph = load_graph(tmp_path / "store")
    Schema.of(graph).save(tmp_path / "run")
    return graph, Schema.load(tmp_path / "run")


def later(tmp_path, schema, files, **keys):
    return load_like(schema, write(tmp_path / "new", **FILES | files), **keys)


def column(*cells, separator=","):
    rows = [[name, label, cell] for name, label, cell in zip("abcd", "xyxy", cells, strict=False)]
    return {"nodes_csv": as_csv([["id", "label", "size"], *rows], separator)}


@pytest.mark.parametrize("through_store", [False, True])
@pytest.mark.parametrize(
    ("telling", "doubtful", "separator"),
    [
        ("1,5", "2,262", ","),
        ("1.234,5", "2.262", ","),
        ("1.234.567", "2.262", "\t"),
        ("1,5", "2.262", ";"),
        ("1.5", "2.262", ";"),
        ("1,234.5", "2,262", "\t"),
        ("0,5;1,25", "2,262;1,500", ","),
    ],
)
def test_the_decimal_mark_of_a_column(telling, doubtful, separator, through_store, tmp_path):
    old, schema = trained_on(tmp_path, column(doubtful, telling, separator=separator), through_store)
    new = later(tmp_path, schema, column(doubtful, doubtful, separator=separator)).graph
    assert features_of(new).tolist() == [features_of(old)[0].tolist()] * 2


def test_another_decimal_mark_is_taken_only_if_nothing_depends_on_it(tmp_path):
    old, schema = trained_on(tmp_path, column("1,5", "2,262"))
    assert features_of(later(tmp_path, schema, column("1.5", "3")).graph)[0] == features_of(old)[0]
    with pytest.raises(InputError, match=r"row 2.*'1\.5'.*data\.decimal=point"):
        later(tmp_path, schema, column("1.5", "2.262"))
    new = later(tmp_path, schema, column("1.5", "2.262"), decimal="point").graph
    assert features_of(new).tolist() == features_of(old).tolist()


def test_another_unit_is_refused(tmp_path):
    _, schema = trained_on(tmp_path, column("1.5 kg", "2 kg"))
    with pytest.raises(InputError, match="'1500 g' has another unit than 'kg'"):
        later(tmp_path, schema, column("1500 g", "2000 g"))


@pytest.mark.parametrize("through_store", [False, True])
def test_the_decimal_mark_of_weights_and_of_a_matrix(through_store, tmp_path):
    files = {"edges_csv": 'src,dst,weight\na,b,"2,262"\nb,a,"1,5"\n', "features_csv": '"2,262",1\n"1,5",2\n'}
    _, schema = trained_on(tmp_path, files, through_store, directed=True)
    files = {"edges_csv": 'src,dst,weight\na,b,"2,262"\n', "features_csv": '"2,262",1\n"1,500",2\n'}
    graph = later(tmp_path, schema, files).graph
    assert edges_of(graph) == {("a", "edge", "b"): pytest.approx(2.262)}
    np.testing.assert_allclose(features_of(graph), [[2.262, 1], [1.5, 2]])


def test_a_store_whose_weights_were_read_with_another_mark(tmp_path):
    _, schema = trained_on(tmp_path, {"edges_csv": 'src,dst,weight\na,b,"1,5"\n'})
    new = write(tmp_path / "new", **FILES | {"edges_csv": 'src,dst,weight\na,b,"2,262"\n'})
    write_store(load_graph(new), tmp_path / "store")
    with pytest.raises(InputError, match="import --like"):
        load_like(schema, tmp_path / "store")


def test_a_map_of_numbers_does_not_become_one_of_indices(tmp_path):
    _, schema = trained_on(tmp_path, {"features_json": '{"a": [0.5, 1], "b": [2, 0]}'})
    graph = later(tmp_path, schema, {"features_json": '{"a": [1, 0], "b": [0, 1]}'}).graph
    assert features_of(graph).tolist() == [[1, 0], [0, 1]]


def test_the_columns_keep_their_roles(tmp_path):
    files = {"edges_csv": "payer,shop,payee\na,zed,b\nb,a,a\nb,yon,b\n"}
    _, schema = trained_on(tmp_path, files, directed=True)
    graph = later(tmp_path, schema, {"edges_csv": "payee,shop,payer\nb,a,a\n"}).graph
    assert pairs_of(graph) == {("a", "b")}


@pytest.mark.parametrize("zipped", [False, True])
def test_files_that_training_named_by_a_pattern(zipped, tmp_path):
    files = {"nodes_csv": FILES["nodes_csv"], "calls1_csv": "src,dst\na,b\n", "calls2_csv": "src,dst\nb,a\n"}
    old = load_graph(data := write(tmp_path / "data", **files), edges="calls*.csv", directed=True)
    data = shutil.make_archive(data, "zip", data) if zipped else data
    assert pairs_of(load_like(Schema.of(old), data).graph) == {("a", "b"), ("b", "a")}


def test_a_feature_does_not_become_the_label(tmp_path):
    old, schema = trained_on(tmp_path, {"nodes_csv": "id,label,class\na,x,1\nb,y,2\n"})
    graph = later(tmp_path, schema, {"nodes_csv": "id,class\na,1\nb,2\n"}).graph
    assert (features_of(graph).tolist(), labels_of(graph)) == (features_of(old).tolist(), {})


def test_a_table_without_a_header_gains_none(tmp_path):
    _, schema = trained_on(tmp_path, {"nodes_csv": "a,x\nb,y\nc,x\n"})
    graph = later(tmp_path, schema, {"nodes_csv": "c,x\na,y\nb,y\n"}).graph
    assert labels_of(graph) == {"c": "x", "a": "y", "b": "y"}


def with_labels(names):
    return {"nodes_csv": [["id", "label"], *zip("abcd", names, strict=False)]}


@pytest.mark.parametrize(
    ("trained", "given", "meant"),
    [
        (["4.0", "4.5", "5.0"], ["4.0", "5.0"], ["4.0", "5.0"]),
        (["4.0", "4.5", "5.0"], ["5", "4,50"], ["5.0", "4.5"]),
        (["1", "2"], ["1.0", "2.0", "other"], ["1", "2", "other"]),
        (["1", "NA", "EU"], ["1", "NA"], ["1", "NA"]),
        (["1", "2"], ["NA", "NA", "2"], [None, None, "2"]),
        (["1", "1,000"], ["1,000", "1,000"], ["1,000", "1,000"]),
        (["01", "02"], ["2", "1"], ["02", "01"]),
    ],
)
def test_labels_are_spelt_as_in_training(trained, given, meant, tmp_path):
    _, schema = trained_on(tmp_path, with_labels(trained))
    found = labels_of(later(tmp_path, schema, with_labels(given)).graph)
    assert [found.get(name) for name in "abcd"[: len(given)]] == meant


@pytest.mark.parametrize("cells", [("1.5", "2"), ("2020-01-05", "2021-02-06"), ("[0.5, 1]", "[2, 3]")])
def test_an_empty_cell_is_a_gap(cells, tmp_path):
    _, schema = trained_on(tmp_path, column(*cells))
    assert later(tmp_path, schema, column(cells[0], "")).fallbacks == {"gaps in 'size'": 1}


def test_a_run_from_a_store_scores_a_later_file(tmp_path):
    sizes = {"4.0": "1,125", "4.5": "5,5", "5.0": "9,875"}
    rows = [[f"n{n}", label, sizes[label]] for n, label in enumerate([*sizes] * 20)]
    files = {"nodes_csv": [["id", "label", "size"], *rows], "edges_csv": "src,dst\nn0,n3\n"}
    write_store(load_graph(write(tmp_path / "old", **files)), tmp_path / "store")
    settings = {"model": {"name": "mlp", "dropout": 0}, "train": {"epoch_max": 40, "lr": 0.05}}
    run = gtrain.train(tmp_path / "store", out=tmp_path / "run", **settings)
    files = {"nodes_csv": 'id,label,size\na,4.0,"1,125"\nb,5.0,"9,875"\n', "edges_csv": "src,dst\n"}
    assert run.evaluate(write(tmp_path / "new", **files))["new"]["accuracy"] == 1


def test_the_schema_says_its_format(tmp_path):
    trained_on(tmp_path, {})
    first = Path(__file__).parents[1] / "graph/samples/run-1"
    assert [
        json.loads((run / "schema/schema.json").read_text())["format"] for run in (first, tmp_path / "run")
    ] == [1, 2]


def random_cells(rng, count):
    """Return a column of some kind, in which only a few cells tell how it is written."""
    comma, day_first, unit = rng.random() < 0.5, rng.random() < 0.5, rng.choice(["", " kg", "%"])

    def number(telling):
        text = (
            f"{rng.integers(1, 99)}.{rng.integers(1, 9)}"
            if telling
            else f"{rng.integers(1, 999)}{rng.choice(list('.,'))}{rng.integers(100, 999)}"
        )
        return text.translate(str.maketrans(".,", ",.")) if comma else text

    def day(telling):
        when = date(2020, rng.integers(1, 13), 1) + timedelta(
            int(rng.integers(13, 27) if telling else rng.integers(12))
        )
        return when.strftime("%d/%m/%Y" if day_first else "%m/%d/%Y")

    def words(mark, most):
        return mark.join(rng.choice(["red", "Old", "big top", "7", "7.0", "NA"], rng.integers(1, most + 1)))

    make = rng.choice(
        [
            lambda telling: number(telling) + unit,
            day,
            lambda telling: words("", 1),
            lambda telling: words("|", 3),
            lambda telling: words(" ", 9),
            lambda telling: f"{rng.integers(9)},{rng.integers(100, 999)};{rng.integers(9)}",
            lambda telling: str(rng.integers(0, 2, 4).tolist()),
            lambda telling: f"{rng.integers(5) if telling else rng.integers(10, 14):02}",
        ]
    )
    return [make(n < 2) if n < 2 or rng.random() < 0.9 else "" for n in range(count)], number


@pytest.mark.parametrize("seed", range(25))
def test_any_subset_of_the_training_rows_is_encoded_as_it_was(seed, tmp_path):
    rng, count = np.random.default_rng(seed), 30
    separator = rng.choice([",", ";", "\t"])
    columns, numbers = zip(*(random_cells(rng, count) for _ in range(6)), strict=True)
    classes = [["4.0", "4.5", "5.0"], ["1", "NA", "x"], ["1.0", "2", "NA"], ["1", "1,000", "01"]][seed % 4]
    nodes = [[f"n{n}", classes[n % 3], *cells] for n, cells in enumerate(zip(*columns, strict=True))]
    edges = [[f"n{n}", f"n{n}", numbers[0](n < 2)] for n in range(count)]

    def files(rows):
        own = [nodes[n] for n in rows]
        return {
            "nodes_csv": as_csv([["id", "label", "a", "b", "c"], *(row[:5] for row in own)], separator),
            "features_csv": as_csv([["id", "d", "e", "f"], *([row[0], *row[5:]] for row in own)], separator),
            "edges_csv": as_csv([["src", "dst", "weight"], *(edges[n] for n in rows)], separator),
        }

    old, schema = trained_on(tmp_path, files(range(count)), through_store=seed % 2)
    for size in (1, 2, 5, 20):
        rows = rng.choice(count, size, replace=False)
        new, names = later(tmp_path, schema, files(rows)).graph, {f"n{n}" for n in rows}
        assert features_of(new).tolist() == features_of(old)[rows].tolist()
        assert labels_of(new) == {name: label for name, label in labels_of(old).items() if name in names}
        assert edges_of(new) == {edge: weight for edge, weight in edges_of(old).items() if edge[0] in names}
