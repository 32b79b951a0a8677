"""Tiny made-up data, under the names that the manual's examples use."""

import shutil

import networkx
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

import gtrain
from gtrain.dataloaders import Loader

pd = pytest.importorskip("pandas")
TABLES = ("shops", "DATA", "cora", "pubmed", "graphs/cora")
GROWN = ("grown", "grown_shops")


def frames(count=60):
    """A larger count adds shops and roads to those of a smaller one."""
    numbers = np.arange(count)
    ids = np.array([f"{'ba'[number % 2]}{number}" for number in range(count)])
    kinds = np.array(["bakery", "books", "fraud"])[numbers % 3]
    shops = pd.DataFrame({"id": ids, "label": kinds, "revenue": (numbers % 3 + np.sin(numbers)).round(2)})
    shops["city"] = np.array(["Lyon", "Oslo"])[numbers // 3 % 2]
    roads = [(ids[n], ids[n - back], name) for name, back in [("cites", 3), ("near", 7)] for n in numbers[7:]]
    return shops, pd.DataFrame(roads, columns=["src", "dst", "relation"])


def arrays(count=60):
    rng, labels = np.random.default_rng(0), np.arange(count) % 2
    features = (rng.normal(size=(count, 4)) + labels[:, None]).astype(np.float32)
    return rng.integers(count, size=(2, 4 * count)), features, labels


def write_files(folder):
    for name in (*TABLES, *GROWN):
        (folder / name).mkdir(parents=True)
        for file, frame in zip(("nodes", "edges"), frames(72 if name in GROWN else 60), strict=True):
            frame.to_csv(folder / name / f"{file}.csv", index=False)
    (folder / "new.txt").write_text("b60\na61\n")
    club = networkx.path_graph(12)
    networkx.set_node_attributes(club, {node: "red" if node < 6 else "blue" for node in club}, "team")
    networkx.write_graphml(club, folder / "club.graphml")


def fill(folder, files, page):
    """A page that does not train `runs/shops` itself finds it there."""
    shutil.copytree(files, folder, dirs_exist_ok=True)
    if "runs/shops" in page and "--out runs/shops" not in page:
        gtrain.train(folder / "shops", out=folder / "runs/shops")


def names():
    """Return what Python examples use without making it."""
    shops, roads = frames()
    pairs, features, labels = arrays()
    pyg_data = Data(torch.from_numpy(features), torch.from_numpy(pairs), y=torch.from_numpy(labels))
    return {
        **{"gtrain": gtrain, "load_graph": gtrain.load_graph, "Loader": Loader},
        **{"networkx": networkx, "F": functional, "model": GraphSAGE(4, 8, 2, 2)},
        **{"shops": shops.rename(columns={"label": "kind"}), "roads": roads},
        **{"pairs": pairs, "features": features, "labels": labels},
        **{"pyg_data": pyg_data, "graph": gtrain.load_graph(pyg_data)},
    }
