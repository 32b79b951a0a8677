"""The store, and the commands that write and describe one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from gtrain import InputError, load_graph
from gtrain.cli.main import app
from gtrain.graph import mapped
from gtrain.graph.store import open_store, write_store
from gtrain.readers import summary
from tests.graphs import plain_arrays, plain_graph, typed_graph
from tests.readers.helpers import EDGES, NODES, edges_of, labels_of, splits_of, told, write

SAMPLES = Path(__file__).parent / "samples"
GRAPHS = {
    "plain": plain_graph,
    "sparse": lambda: plain_graph(sparse=True, weighted=True),
    "typed": lambda: typed_graph(weighted=True, multi_label=True),
    "fp16": lambda: load_graph(plain_arrays() | {"x": np.ones((60, 2), np.float16)}),
    "bf16": lambda: load_graph(plain_arrays() | {"x": torch.rand(60, 2).bfloat16()}),
    "bare": lambda: load_graph({"edge_index": np.empty((2, 0), int), "num_nodes": 3}),
    "tables": lambda: load_graph(SAMPLES / "tables"),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_store_gives_back_the_graph(name, tmp_path):
    write_store(graph := GRAPHS[name](), tmp_path / "store")
    opened = load_graph(tmp_path / "store")
    assert told(opened) == told(graph)
    assert (opened.structure_key, opened.directed) == (graph.structure_key, graph.directed)
    assert opened.target.encoders == graph.target.encoders


def test_opening_copies_no_array(monkeypatch):
    maps = []
    monkeypatch.setattr(mapped, "_map", lambda file, own=mapped._map: maps.append(own(file)) or maps[-1])
    graph = load_graph(SAMPLES / "store-1")
    shop, owner = graph.node_types
    arrays = [
        graph.indptr,
        graph.indices,
        graph.edge_relations,
        graph.edge_weights,
        graph.labels,
        graph.splits["val"],
    ]
    arrays += [shop.features.table.numpy(), owner.features.table.indices, shop.ids.to_arrays()[1]]
    for array in arrays:
        assert any(np.shares_memory(array, np.frombuffer(memory, np.uint8)) for memory in maps)


def test_the_first_format_still_opens():
    graph = open_store(SAMPLES / "store-1")
    assert labels_of(graph) == {"007": "bakery", "7": "books", "é": "bakery"}
    assert edges_of(graph)[("shop", "é"), "~edge", ("owner", "bob")] == 0.5
    assert splits_of(graph) == {"train": {"007"}, "val": {"7"}, "test": {"é"}}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: (s / "indices.npy").unlink(), r"indices\.npy cannot be read"),
        (lambda s: (s / "labels.npy").write_bytes((s / "labels.npy").read_bytes()[:-1]), "cut off"),
        (lambda s: np.save(s / "indices.npy", np.full(6, 5, np.int32)), "not within 0 to 4"),
        (lambda s: np.save(s / "0.features.npy", np.ones((2, 2), np.float32)), "damaged"),
        (lambda s: (s / "store.json").write_text('{"format": 1}'), "damaged"),
        (lambda s: (s / "store.json").write_text('{"format": 99}'), "Upgrade gtrain"),
    ],
)
def test_a_damaged_store_is_refused(damage, message, tmp_path):
    damage(store := shutil.copytree(SAMPLES / "store-1", tmp_path / "store"))
    with pytest.raises(InputError, match=message):
        load_graph(store)


def zero_the_last_quarter(data):
    return data[: -(quarter := len(data) // 4)] + bytes(quarter)


def flip_a_bit(data, place=-4):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.mark.parametrize("damage", [zero_the_last_quarter, flip_a_bit, lambda data: b""])
@pytest.mark.parametrize("name", ["typed", "tables"])
def test_damage_to_any_file_is_refused_by_name(name, damage, tmp_path):
    write_store(GRAPHS[name](), store := tmp_path / "store")
    for file in store.iterdir():
        file.write_bytes(damage(before := file.read_bytes()))
        if file.read_bytes() != before:
            with pytest.raises(InputError, match=file.name):
                load_graph(store)
        file.write_bytes(before)


def test_a_large_array_is_sampled_at_opening_and_read_whole_by_verify(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "_BLOCK_BYTES", 256)
    write_store(load_graph(plain_arrays() | {"x": np.ones((60, 100))}), store := tmp_path / "store")
    assert "60" in run("inspect", store, "--verify")
    before = (file := store / "0.features.npy").read_bytes()
    file.write_bytes(flip_a_bit(before, 300))
    load_graph(store)
    with pytest.raises(InputError, match=r"0\.features\.npy is damaged"):
        run("inspect", store, "--verify")
    file.write_bytes(before[:8000] + bytes(2000) + before[10000:])
    with pytest.raises(InputError, match=r"0\.features\.npy is damaged"):
        load_graph(store)


@pytest.mark.parametrize(("data", "message"), [("store-1", "no checksums"), ("tables", "is no store")])
def test_what_has_no_checksums_is_not_called_verified(data, message):
    with pytest.raises(InputError, match=message):
        run("inspect", SAMPLES / data, "--verify")


def test_an_empty_folder_is_filled_where_no_folder_can_be_replaced(tmp_path, monkeypatch):
    def as_on_windows(path, target, replace=Path.replace):
        if Path(target).is_dir():
            raise PermissionError(13, "Access is denied")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    write_store(graph := plain_graph(), tmp_path)
    assert told(load_graph(tmp_path)) == told(graph)


def test_of_two_imports_into_one_folder_the_first_stays(tmp_path, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        write_store(typed_graph(), tmp_path / "store")
        mapped.save_manifest(*arguments)

    monkeypatch.setattr(mapped, "save_manifest", overtaken)
    with pytest.raises(InputError, match="exists and is not empty"):
        write_store(plain_graph(), tmp_path / "store")
    assert told(load_graph(tmp_path / "store")) == told(typed_graph())


def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(mapped, "save_manifest", full)
    with pytest.raises(OSError, match="No space"):
        write_store(plain_graph(), tmp_path / "store")
    assert not list(tmp_path.iterdir())


def test_a_store_can_only_be_split_again(tmp_path):
    write_store(
        graph := load_graph(write(tmp_path, nodes_csv=NODES, edges_csv=EDGES), id="id"), tmp_path / "s"
    )
    assert told(load_graph(tmp_path / "s", id="id")) == told(graph)
    for keys in ({"resplit": True, "split_seed": 3}, {"train_fraction": 0.5}):
        assert told(load_graph(tmp_path / "s", **keys)) == told(load_graph(tmp_path, **keys)) != told(graph)
    for key, value in {"directed": True, "inductive": True, "split_seed": 1}.items():
        with pytest.raises(InputError, match=f"data.{key} cannot change the store"):
            load_graph(tmp_path / "s", **{key: value})


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_import_and_inspect(tmp_path):
    rows = "id,kind\na,[bold]x\nb,[bold]x\nc,\x1b[2Jy\nd,\n"
    data = write(tmp_path / "data", nodes_csv=rows, edges_csv="src,dst\na,b\nb,c\nc,c\n")
    run("import", data, "--out", tmp_path / "store", "--label", "kind", "data.directed=true")
    found = json.loads(run("inspect", tmp_path / "store", "--json"))
    keys = ("nodes", "edges", "classes", "labelled", "isolated", "self_loops")
    assert [found[key] for key in keys] == [4, 3, 2, 3, 1, 1]
    assert found["homophily"]["edges"] == 0.5
    shown = run("inspect", tmp_path / "store")
    assert "[bold]x" in shown and "\x1b" not in shown and "have no neighbour" in shown
    assert "No node has a label" in run("inspect", data)
    with pytest.raises(InputError, match="not empty"):
        run("import", data, "--out", data)


def test_homophily_equals_pygs():
    from torch_geometric.utils import homophily, remove_self_loops

    graph = plain_graph(directed=False)
    pairs = torch.tensor([(int(src), int(dst)) for src, _, dst in edges_of(graph)]).T
    expected = homophily(remove_self_loops(pairs)[0], torch.from_numpy(graph.labels))
    assert summary.summarise(graph)["homophily"]["edges"] == pytest.approx(expected, abs=1e-4)
