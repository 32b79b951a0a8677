"""Benchmarks as published, on made-up samples and on the real graphs."""

import collections
import gzip
import json
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from torch_geometric import datasets

from gtrain import InputError, load_graph
from tests.graphs import plain_arrays
from tests.readers.helpers import as_csv, edges_of, features_of, labels_of, pairs_of, splits_of, told, write

ARRAYS = plain_arrays(nodes=12, edges=30, width=3)
ARRAYS["edge_index"] = np.unique(ARRAYS["edge_index"], axis=1)
X, Y, PAIRS = ARRAYS["x"], ARRAYS["y"], ARRAYS["edge_index"]
ADJ = scipy.sparse.csr_array((np.ones(PAIRS.shape[1]), tuple(PAIRS)), (12, 12))
SPLITS = {name: ARRAYS[f"{name}_idx"] for name in ("train", "val", "test")}


def assert_is_the_sample(path, **options):
    assert told(load_graph(path, directed=True, **options)) == told(load_graph(ARRAYS, directed=True))


def test_graphsaint(tmp_path, caplog):
    write_flickr(tmp_path)
    scipy.sparse.save_npz(tmp_path / "adj_train.npz", ADJ)
    load_graph(tmp_path, inductive=True)
    assert not caplog.text
    assert_is_the_sample(tmp_path)
    assert "adj_train.npz is not used" in caplog.text and "data.inductive=true" in caplog.text
    write(tmp_path, class_map_json=json.dumps({"3": [1, 1], "0": [0, 1]}))
    assert labels_of(load_graph(tmp_path)) == {"3": {"0", "1"}, "0": {"1"}}


def test_npz_with_masks(tmp_path):
    masks = {
        f"{name}_masks": [np.zeros(12, bool), np.isin(range(12), nodes)] for name, nodes in SPLITS.items()
    }
    np.savez(tmp_path / "g.npz", node_features=X, node_labels=Y, edges=PAIRS.T, **masks)
    assert_is_the_sample(tmp_path, split_index=1)
    (tmp_path / "g.npz").write_bytes((tmp_path / "g.npz").read_bytes()[:-30])
    with pytest.raises(InputError, match=r"g\.npz is cut off"):
        load_graph(tmp_path)


@pytest.mark.parametrize("joint", ["_", "_matrix."])
def test_npz_with_csr_parts(joint, tmp_path):
    matrices = {"adj": ADJ, "attr": scipy.sparse.csr_array(X)}
    parts = {
        n + joint + p: getattr(m, p)
        for n, m in matrices.items()
        for p in ("data", "indices", "indptr", "shape")
    }
    np.savez(
        tmp_path / "g.npz",
        labels=Y,
        metadata=np.array({}),
        **parts,
        **{f"{k}_idx": v for k, v in SPLITS.items()},
    )
    assert_is_the_sample(tmp_path / "g.npz")


def test_reddit(tmp_path):
    write_reddit(tmp_path)
    assert_is_the_sample(tmp_path)


def test_linqs(tmp_path):
    write(tmp_path, g_content="p1\t0\t1\tAI\n7\t1\t1\tML\n", g_cites="7\tp1\nabsent\t7\n")
    graph = load_graph(tmp_path, directed=True)
    assert (pairs_of(graph), labels_of(graph)) == ({("p1", "7")}, {"p1": "AI", "7": "ML"})
    assert features_of(graph).tolist() == [[0, 1], [1, 1]]


def test_hgb(tmp_path, caplog):
    nodes = "0\tm0\t0\t1,2\n1\tm1\t0\t3,4\n2\tm2\t0\t5,6\n3\ta\t1\n"
    write(
        tmp_path,
        node_dat=nodes,
        link_dat="0\t3\t0\t1.0\n3\t0\t1\t1.0\n",
        label_dat="0\tm0\t0\t0,1\n1\tm1\t0\t1\n",
    )
    (tmp_path / "label.dat.test").write_text("2\tm2\t0\t0\n")
    graph = load_graph(tmp_path)
    assert set(edges_of(graph)) == {(("0", "0"), "0", ("1", "3")), (("1", "3"), "1", ("0", "0"))}
    assert labels_of(graph) == {"0": {"0", "1"}, "1": {"1"}, "2": {"0"}}
    assert splits_of(graph)["test"] == {"2"}
    assert "replaced by random ones" in caplog.text
    with pytest.raises(InputError, match=r"link\.dat, row 1.*'9'"):
        load_graph(write(tmp_path, link_dat="0\t9\t0\t1.0\n"))


def write_planetoid(folder):
    x, y, test = scipy.sparse.csr_matrix(X), np.eye(3)[Y], [11, 9, 10]
    graph = collections.defaultdict(list, {node: PAIRS[1, PAIRS[0] == node].tolist() for node in range(12)})
    parts = {"allx": x[:9], "ally": y[:9], "tx": x[test], "ty": y[test], "y": y[:4], "graph": graph}
    for name, part in parts.items():
        (folder / f"ind.g.{name}").write_bytes(pickle.dumps(part, 2))
    (folder / "ind.g.test.index").write_text("11\n9\n10\n")


def test_planetoid(tmp_path):
    write_planetoid(tmp_path)
    splits = {"train_idx": range(4), "val_idx": range(4, 9), "test_idx": range(9, 12)}
    assert told(load_graph(tmp_path)) == told(load_graph(ARRAYS | splits))


def test_a_pickle_runs_no_code(tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_planetoid(tmp_path)
    (tmp_path / "ind.g.graph").write_bytes(pickle.dumps(Hostile()))
    with pytest.raises(InputError, match="runs no code"):
        load_graph(tmp_path)
    assert not (tmp_path / "ran").exists()


def write_gzipped(folder, tables):
    for name, rows in tables.items():
        (file := folder / f"{name}.csv.gz").parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(gzip.compress(as_csv(np.reshape(rows, (len(rows), -1)).tolist()).encode()))


def write_ogb(root, typed, binary):
    """Return what the `ogb` package needs to know of the sample."""
    raw, writes, inner = root / "raw", np.array([[0, 1, 1], [3, 4, 11]]), "paper/" * typed
    labels = np.where(np.arange(12) == SPLITS["train"][0], np.nan, Y)[:, None]
    relations = {"author___writes___paper": writes, "paper___cites___paper": PAIRS}
    raw.mkdir(parents=True)
    write_gzipped(
        root / "split/time", {inner + name.replace("val", "valid"): SPLITS[name] for name in SPLITS}
    )
    if typed:
        write_gzipped(root / "split/time", {"nodetype-has-split": [["author", "paper"], [False, True]]})
    if typed and binary:
        np.savez(raw / "num_nodes_dict.npz", author=[3], paper=[12])
        np.savez(raw / "edge_index_dict.npz", **relations)
        np.savez(raw / "num_edges_dict.npz", **{name: [pairs.shape[1]] for name, pairs in relations.items()})
        np.savez(raw / "node_feat_dict.npz", paper=X)
        np.savez(raw / "node-label.npz", paper=labels)
    elif typed:
        tables = {"num-node-dict": [["author", "paper"], [3, 12]], "node-feat/paper/node-feat": X}
        tables |= {
            "nodetype-has-label": [["author", "paper"], [False, True]],
            "node-label/paper/node-label": labels,
        }
        for name, pairs in relations.items():
            tables |= {f"relations/{name}/edge": pairs.T, f"relations/{name}/num-edge-list": [pairs.shape[1]]}
        write_gzipped(raw, tables | {"triplet-type-list": [name.split("___") for name in relations]})
    elif binary:
        np.savez(
            raw / "data.npz",
            edge_index=PAIRS,
            num_nodes_list=[12],
            num_edges_list=[PAIRS.shape[1]],
            node_feat=X,
        )
        np.savez(raw / "node-label.npz", node_label=labels)
    else:
        tables = {"edge": PAIRS.T, "num-node-list": [12], "num-edge-list": [PAIRS.shape[1]]}
        write_gzipped(raw, tables | {"node-feat": X, "node-label": labels})
    return {
        **{
            "dir_path": str(root),
            "version": 1,
            "download_name": "",
            "split": "time",
            "add_inverse_edge": "False",
        },
        **{"num tasks": 1, "task type": "", "eval metric": "", "num classes": 3, "is hetero": str(typed)},
        **{"binary": str(binary), "additional node files": "None", "additional edge files": "None"},
    }


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("typed", [False, True])
def test_ogb_equals_the_ogb_package(typed, binary, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "outdated", None)  # or importing ogb asks a server for updates
    pytest.importorskip("ogb")
    from ogb.nodeproppred.dataset import NodePropPredDataset

    about = write_ogb(tmp_path, typed, binary)
    graph = load_graph(tmp_path, directed=True)
    (tmp_path / "processed").mkdir()
    (tmp_path / "RELEASE_v1.txt").touch()
    reference = NodePropPredDataset("sample", meta_dict=about)
    (theirs, labels), split = reference[0], reference.get_idx_split()
    if typed:
        x, labels, split = (
            theirs["node_feat_dict"]["paper"],
            labels["paper"],
            {k: v["paper"] for k, v in split.items()},
        )
        edges = {
            ((s, str(a)), r, (d, str(b)))
            for (s, r, d), pairs in theirs["edge_index_dict"].items()
            for a, b in pairs.T
        }
        assert {t.name: t.count for t in graph.node_types} == theirs["num_nodes_dict"]
    else:
        x, edges = theirs["node_feat"], {(str(a), "edge", str(b)) for a, b in theirs["edge_index"].T}
    known = {str(node): str(int(label)) for node, label in enumerate(labels[:, 0]) if label >= 0}
    assert (set(edges_of(graph)), labels_of(graph), features_of(graph).tolist()) == (edges, known, x.tolist())
    assert list(splits_of(graph).values()) == [
        set(map(str, split[k])) & set(known) for k in ("train", "valid", "test")
    ]


@pytest.mark.parametrize("typed", [False, True])
def test_ogb_split_schemes(typed, tmp_path):
    write_ogb(tmp_path, typed, False)
    expected = splits_of(load_graph(tmp_path))
    write_gzipped(tmp_path / "split/other", {"paper/" * typed + "train": [0, 1]})
    with pytest.raises(InputError, match=r"data\.split: other, time"):
        load_graph(tmp_path)
    assert splits_of(load_graph(tmp_path, split="time")) == expected
    (tmp_path / "split").rename(tmp_path / "old")
    (tmp_path / "old/time").rename(tmp_path / "split")
    assert splits_of(load_graph(tmp_path)) == expected


def test_ogb_edges_that_are_cut_off(tmp_path):
    write_ogb(tmp_path, False, False)
    write_gzipped(tmp_path / "raw", {"edge": PAIRS.T[:-1]})
    with pytest.raises(InputError, match=r"edge\.csv\.gz.*cut off"):
        load_graph(tmp_path)


@pytest.mark.parametrize("typed", [False, True])
def test_what_ogbs_own_writer_saves(typed, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "outdated", None)
    monkeypatch.chdir(tmp_path)
    pytest.importorskip("ogb")
    from ogb.io import DatasetSaver

    def of_type(value):
        return {"paper": value} if typed else value

    saver = DatasetSaver("ogbn-sample", typed, 1)
    if typed:
        graph = {"edge_index_dict": {("paper", "edge", "paper"): PAIRS}, "num_nodes_dict": {"paper": 12}}
        saver.save_graph_list([graph | {"node_feat_dict": {"paper": X}, "node_year": {"paper": Y}}])
    else:
        saver.save_graph_list([{"edge_index": PAIRS, "num_nodes": 12, "node_feat": X, "node_year": Y}])
    saver.save_target_labels(of_type(Y[:, None]))
    saver.save_split({name.replace("val", "valid"): of_type(SPLITS[name]) for name in SPLITS}, "time")
    assert_is_the_sample(root := Path(saver.dataset_dir))
    assert "node_year" in caplog.text

    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(dict.fromkeys(["train", "valid", "test"], Hostile()), root / "split/time/split_dict.pt")
    with pytest.raises(InputError, match="runs no code"):
        load_graph(root)
    assert not (tmp_path / "ran").exists()


def write_flickr(raw):
    scipy.sparse.save_npz(raw / "adj_full.npz", ADJ)
    np.save(raw / "feats.npy", X)
    roles = {role: nodes.tolist() for role, nodes in zip(("tr", "va", "te"), SPLITS.values(), strict=True)}
    write(raw, role_json=json.dumps(roles), class_map_json=json.dumps(dict(enumerate(Y.tolist()))))


def write_reddit(raw):
    roles = sum(np.isin(range(12), nodes) * number for number, nodes in enumerate(SPLITS.values(), 1))
    np.savez(raw / "reddit_data.npz", feature=X, label=Y, node_types=roles)
    scipy.sparse.save_npz(raw / "reddit_graph.npz", ADJ.tocoo())


def write_heterophilous(raw):
    masks = {f"{name}_masks": [np.isin(range(12), nodes)] * 10 for name, nodes in SPLITS.items()}
    np.savez(raw / "tolokers.npz", node_features=X, node_labels=Y, edges=PAIRS.T, **masks)


def write_geom_gcn(raw, indices=False):
    cells = [[n, 3, 3] if indices else X[n].tolist() for n in range(12)]
    rows = [[n, ",".join(map(str, cells[n])), Y[n]] for n in range(12)][:: -1 if indices else 1]
    head = ["node_id", "feature(feature_amount:11)" if indices else "feature", "label"]
    write(raw, **{"out1_node_feature_label_txt": as_csv([head, *rows], "\t")})
    write(raw, **{"out1_graph_edges_txt": as_csv([["node_id", "node_id"], *PAIRS.T], "\t")})
    for split in range(10):
        masks = {f"{name}_mask": np.isin(range(12), (nodes + split) % 12) for name, nodes in SPLITS.items()}
        np.savez(raw / f"{'film' if indices else 'texas'}_split_0.6_0.2_{split}.npz", **masks)


@pytest.mark.parametrize(
    ("name", "arguments", "raw", "write_raw"),
    [
        ("Flickr", [], "raw", write_flickr),
        ("Reddit", [], "raw", write_reddit),
        ("HeterophilousGraphDataset", ["tolokers"], "tolokers/raw", write_heterophilous),
        ("WebKB", ["texas"], "texas/raw", write_geom_gcn),
        ("Actor", [], "raw", lambda raw: write_geom_gcn(raw, indices=True)),
    ],
)
def test_a_pyg_root_equals_pygs_dataset(name, arguments, raw, write_raw, tmp_path, monkeypatch, caplog):
    (tmp_path / raw).mkdir(parents=True)
    write_raw(tmp_path / raw)
    monkeypatch.setattr(kind := getattr(datasets, name), "download", lambda _: pytest.fail("a download"))
    dataset = kind(str(tmp_path), *arguments)
    index = 4 if dataset[0].train_mask.ndim == 2 else 0
    assert told(load_graph(tmp_path, split_index=index)) == told(load_graph(dataset, split_index=index))
    assert not caplog.text


def test_a_root_with_two_datasets(tmp_path):
    for name in "ab":
        write_geom_gcn(tmp_path / name / "raw")
    with pytest.raises(InputError, match="several graphs: 'a/raw', 'b/raw'"):
        load_graph(tmp_path)


FACEBOOK = {"nodes": "facebook_target.csv", "label": "page_type", "feature_file": "facebook.json"}


@pytest.mark.parametrize(
    ("name", "options", "published"),
    [
        ("cora", {}, (2708, 2 * 5278, 7)),
        ("cora_npz", {}, (2708, 5429, 7)),
        ("facebook", FACEBOOK, (22470, 171002, 4)),
        ("arxiv_nofeat", {}, (169343, 1166243, 40)),
        ("minesweeper", {}, (10000, 39402, 2)),
        ("aifb", {}, (8285, 29043, 4)),
        ("mutag", {}, (23644, 74227, 2)),
    ],
)
def test_real_graphs_have_their_published_sizes(name, options, published, data):
    if name in ("aifb", "mutag"):
        pytest.importorskip("pyoxigraph")
    graph = load_graph(data / name, directed=True, **options)
    assert (graph.num_nodes, graph.num_edges, len(graph.classes)) == published
