"""Graphs that are built under a bound on memory: the same graph, little memory, and early refusals."""

import json
import re
import shutil
import signal
import tracemalloc
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch
from typer.testing import CliRunner

import gtrain
from gtrain import InputError, load_graph
from gtrain.cli.main import app
from gtrain.graph import mapped
from gtrain.graph.build.edges import sort_into
from gtrain.graph.build.raw import Edges, Nodes, RawGraph, build_graph
from gtrain.graph.store import write_store
from gtrain.kernels import jit
from gtrain.memory import chunks, limit
from gtrain.readers.layouts import ogb, saint
from gtrain.readers.summary import summarise
from tests.graphs import dense_relations, plain_arrays, typed_graph
from tests.readers.helpers import features_of, told


def force_to_disk(monkeypatch, at_once=16):
    monkeypatch.setattr(limit, "fits", lambda size: False)
    monkeypatch.setattr(chunks, "AT_ONCE", at_once)
    monkeypatch.setattr("gtrain.graph.build.edges._BUCKET", at_once)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def save(folder, arrays):
    folder.mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / name, array)
    return folder


def raw_graph(typed, weighted, in_order):
    """Repeats, a hub, edges of no weight, and node numbers of more than one digit of the sort."""
    rng, counts = np.random.default_rng(0), {"a": 5000, "b": 7} if typed else {"a": 5000}

    def relation(name, src, dst):
        ends = [
            rng.choice(rng.integers(counts[kind], size=20), 300, p=[0.43] + [0.03] * 19)
            for kind in (src, dst)
        ]
        ends = np.array(ends) if src != dst else np.hstack([ends, np.array(ends)[::-1, :100]])
        ends = ends[:, np.argsort(ends[0])] if in_order else ends
        return Edges(*ends, rng.integers(4, size=ends.shape[1]) / 4 if weighted else None, name, src, dst)

    edges = [relation("r", "a", "a")]
    if typed:
        up = relation("up", "b", "a")
        edges += [up, Edges(up.dst, up.src, up.weight, "down", "a", "b"), relation("in", "a", "b")]
        edges += [Edges([1, 2, 2], [2, 1, 1], None, "both", "b", "b")]
    return RawGraph([Nodes(count, name=name) for name, count in counts.items()], edges, target="a")


def by_the_rules(raw, directed):
    """Return (destination, relation, source, weight) for each edge, in the order of the CSR."""
    starts, relations = {"a": 0, "b": 5000}, []
    for e in raw.edges:
        found = Counter()
        for at, pair in enumerate(
            zip(np.add(e.dst, starts[e.dst_type]), np.add(e.src, starts[e.src_type]), strict=True)
        ):
            found[pair] = 1 if e.weight is None else found[pair] + e.weight[at]
        relations.append(+found)
    turned = [] if directed else [Counter({pair[::-1]: w for pair, w in r.items()}) for r in relations]
    if turned and len(relations) == 1:
        relations = [relations[0] | turned[0]]
    else:
        relations += [r for r in turned if set(r) not in map(set, relations)]
    return sorted((dst, number, src, w) for number, r in enumerate(relations) for (dst, src), w in r.items())


def listed(graph):
    rows = np.repeat(np.arange(graph.num_nodes), np.diff(graph.indptr))
    kinds = np.zeros_like(rows) if graph.edge_relations is None else graph.edge_relations
    weights = np.ones_like(rows) if graph.edge_weights is None else graph.edge_weights
    return list(zip(rows, kinds, graph.indices, weights, strict=True))


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("directed", [False, True])
def test_edges_follow_the_rules_in_memory_and_on_disk(directed, typed, weighted, in_order, monkeypatch):
    raw = raw_graph(typed, weighted, in_order)
    held = build_graph(raw, directed=directed)
    force_to_disk(monkeypatch)
    spilled = build_graph(raw, directed=directed)
    assert held.indices.flags.owndata and not spilled.indices.flags.owndata
    assert listed(held) == listed(spilled) == by_the_rules(raw, directed)
    assert (held.structure_key, held.relations) == (spilled.structure_key, spilled.relations)


def test_what_a_graph_derives_on_disk_equals_the_dense_formula(monkeypatch):
    force_to_disk(monkeypatch)
    graph = typed_graph(weighted=True)
    dense = dense_relations(graph).numpy()
    plain = scipy.sparse.csr_array((graph.plain_weights, graph.indices, graph.indptr), dense.shape[1:])
    np.testing.assert_allclose(plain.toarray(), dense.sum(0) / np.maximum(1, (dense > 0).sum(0)), rtol=1e-6)
    held_out = np.concatenate([graph.splits["val"], graph.splits["test"]])
    dense[:, held_out] = dense[:, :, held_out] = 0
    assert np.array_equal(dense_relations(graph.hide_held_out()), dense)


def as_npy(folder, arrays):
    return save(folder, arrays), {}


def as_typed_npy(folder, arrays):
    kinds = np.arange(arrays["edge_index"].shape[1]) % 3
    return save(folder, arrays | {"edge_type": kinds, "edge_weight": kinds + 0.5}), {"hops": 1}


def as_words(folder, arrays):
    words = np.arange(300) == arrays["y"][:, None]
    return save(folder, arrays | {"x": words, "y": arrays["x"] > 1}), {}


def as_npz(folder, arrays):
    np.savez(folder / "g.npz", **arrays | {"x": np.asfortranarray(arrays["x"], ">f8")})
    return folder, {"feature_precision": "bf16"}


def adjacency(arrays):
    pairs = arrays["edge_index"]
    return scipy.sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), [len(arrays["y"])] * 2)


def as_saint(folder, arrays):
    scipy.sparse.save_npz(folder / "adj_full.npz", adjacency(arrays).tocsr(), compressed=False)
    labels = dict(enumerate((arrays["x"][:, :3] > 1).astype(int).tolist()))
    (folder / "class_map.json").write_text(json.dumps(labels))
    return save(folder, {"feats": arrays["x"].astype(float)}), {}


def as_reddit(folder, arrays):
    scipy.sparse.save_npz(folder / "reddit_graph.npz", adjacency(arrays), compressed=False)
    roles = np.arange(len(arrays["y"])) % 3 + 1
    np.savez(folder / "reddit_data.npz", feature=arrays["x"], label=arrays["y"], node_types=roles)
    return folder, {}


def as_ogb(folder, arrays):
    tables = {"edge": arrays["edge_index"].T, "node-feat": arrays["x"], "node-label": arrays["y"]}
    for name, rows in (tables | {"num-node-list": [len(arrays["y"])]}).items():
        np.savetxt(folder / f"{name}.csv", rows, "%d", ",")
    return folder, {}


LAYOUTS = [as_npy, as_typed_npy, as_words, as_npz, as_saint, as_reddit, as_ogb]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_same_graph_on_disk(layout, tmp_path, monkeypatch):
    folder, options = layout(tmp_path, plain_arrays())
    held = load_graph(folder, **options)
    expected = told(held), summarise(held)
    force_to_disk(monkeypatch)
    monkeypatch.setattr(saint, "_BLOCK", 7)
    monkeypatch.setattr(ogb, "_BLOCK", 64)
    write_store(load_graph(folder, **options), tmp_path / "store")
    spilled = load_graph(tmp_path / "store")
    assert (told(spilled), summarise(spilled)) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_array_of_the_edges_or_features_is_held(layout, tmp_path, monkeypatch):
    def peak(nodes, edges):
        (folder := tmp_path / str(nodes)).mkdir()
        _, options = layout(folder, plain_arrays(nodes=nodes, edges=edges, width=256))
        tracemalloc.start()
        try:
            write_store(graph := load_graph(folder, **options), folder / "store")
            summarise(load_graph(folder / "store"))
            assert graph.hide_held_out().loop_degrees
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    force_to_disk(monkeypatch, 2048)
    monkeypatch.setattr(ogb, "_BLOCK", 4096)
    monkeypatch.setattr("gtrain.readers.files._BLOCK", 4096)
    monkeypatch.setattr(saint, "_BLOCK", 4096)
    monkeypatch.setattr("gtrain.graph.mapped._BLOCK_BYTES", 16384)
    peak(20, 100)  # loads the kernels
    assert peak(1000, 200_000) < 3 * 200_000


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_features_are_stored_and_trained_on_as_they_lie(precision, dtype, tmp_path):
    arrays, store = plain_arrays(), tmp_path / "store"
    rounded = torch.from_numpy(arrays["x"]).to(dtype)
    run("import", save(tmp_path / "data", arrays), "--out", store, f"data.feature_precision={precision}")
    table = load_graph(store).target.features.table
    assert table.dtype == dtype and torch.equal(table, rounded)
    settings = {"train": {"epoch_max": 2}, "precision": "fp32", "device": "cpu"}
    half = gtrain.train(store, out=tmp_path / "half", **settings)
    full = gtrain.train(arrays | {"x": rounded.float()}, out=tmp_path / "full", **settings)
    losses = [
        [json.loads(line)["val_loss"] for line in (r.path / "history.jsonl").read_text().splitlines()]
        for r in (half, full)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_a_feature_too_large_for_fp16_is_refused(monkeypatch):
    force_to_disk(monkeypatch)
    (arrays := plain_arrays())["x"][41, 2] = -(2**17)
    with pytest.raises(InputError, match=r"row 41, column 2 is -131072, too large for fp16.*=bf16"):
        load_graph(arrays, feature_precision="fp16")
    assert features_of(load_graph(arrays, feature_precision="bf16"))[41, 2] == -(2**17)


def test_an_impossible_bound_is_refused_with_one_that_serves(tmp_path, monkeypatch):
    monkeypatch.setattr(limit, "used", lambda: 300 << 20)
    data = save(tmp_path / "data", {"edge_index": [[0], [1]], "num_nodes": 2_000_000})
    for attempt in (
        lambda: load_graph(data, memory="310MiB"),
        lambda: run("inspect", data, "memory=310MiB"),
        lambda: run("import", data, "--out", tmp_path / "new/store", "memory=310MiB"),
    ):
        with pytest.raises(InputError, match=r"memory=310MiB is too little.*2,000,000 nodes") as refusal:
            attempt()
    assert list(tmp_path.iterdir()) == [data] and limit.bound() is None
    assert load_graph(data, memory=re.findall(r"needs memory=(\w+)", str(refusal.value))[0]).num_edges == 2
    with pytest.raises(InputError, match="memory='lots'"):
        load_graph(data, memory="lots")


@pytest.mark.parametrize(
    ("full", "message"), [("out", "The store needs 2MiB"), ("scratch", "edges needs 4MiB")]
)
def test_too_little_disk_is_refused_before_the_sorting(full, message, tmp_path, monkeypatch):
    data, usage = save(tmp_path / "data", plain_arrays(edges=150_000)), shutil.disk_usage(tmp_path)
    (out := tmp_path / "out").mkdir()
    monkeypatch.setenv("GTRAIN_SCRATCH", str(tmp_path / "scratch"))
    monkeypatch.setattr(limit, "fits", lambda size: size < 1 << 20)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda at: usage._replace(free=10_000) if at.name == full else usage
    )
    sizes = []
    monkeypatch.setattr(
        "gtrain.graph.build.edges.sort_into", lambda *a: sizes.append(len(a[2])) or sort_into(*a)
    )
    with pytest.raises(InputError, match=f"{message} in {tmp_path / full}"):
        run("import", data, "--out", out / "store")
    assert 150_000 not in sizes and not list(out.iterdir())


def test_a_terminated_import_leaves_nothing(tmp_path, monkeypatch):
    data, before = save(tmp_path / "data", plain_arrays()), signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(mapped, "save_manifest", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert run("import", data, "--out", tmp_path / "new/store").exit_code == 130
    assert list(tmp_path.iterdir()) == [data] and signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize(("name", "message"), [("indices", "not within"), ("indptr", "do not rise")])
def test_damage_is_found_in_any_piece_of_a_store(name, message, tmp_path, monkeypatch):
    force_to_disk(monkeypatch)
    write_store(load_graph(plain_arrays()), tmp_path / "store")
    array = np.load(file := tmp_path / f"store/{name}.npy")
    array[48] = -1
    np.save(file, array)
    manifest = tmp_path / "store/store.json"  # format 1 has no checksums to find it first
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 1}))
    with pytest.raises(InputError, match=message):
        load_graph(tmp_path / "store")


def test_weights_that_add_up_to_infinity_are_refused():
    with pytest.raises(InputError, match="add up to more than fp32"):
        load_graph({"edge_index": [[0, 0], [1, 1]], "edge_weight": [3e38, 3e38]})


def test_typed_edges_of_objects_are_refused():
    with pytest.raises(InputError, match="whole node numbers"):
        load_graph({"edge_index": np.array([[0], [1]], object), "edge_type": [0], "y": [0, 1]})


def test_compiling_is_no_warning_about_the_data(tmp_path, monkeypatch, caplog):
    def compiling(*given):
        jit._CompileNotice().on_start(
            SimpleNamespace(data={"dispatcher": SimpleNamespace(py_func=summarise)})
        )
        return sort_into(*given)

    data = save(tmp_path, plain_arrays())
    before = run("inspect", data, "--json").stdout
    monkeypatch.setattr("gtrain.graph.build.edges.sort_into", compiling)
    after = run("inspect", data, "--json")
    assert "Compiling" in after.stderr + caplog.text and after.stdout == before
