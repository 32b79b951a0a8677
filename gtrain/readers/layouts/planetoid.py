"""The Planetoid layout (Yang, Cohen and Salakhutdinov 2016), whose pickles are read as data only."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from gtrain.errors import InputError
from gtrain.graph.build.raw import Edges, Nodes, RawGraph
from gtrain.readers.arrays import check_split_index
from gtrain.readers.config import DataConfig
from gtrain.readers.files import check_read_whole
from gtrain.readers.layouts import pickles

FILES = ("ind.*", "trans.*", "raw")
_VALIDATION_NODES = 500  # the public split: those that follow the training nodes


def _load(file: Path) -> Any:
    try:
        if file.suffix == ".index":
            return np.loadtxt(file, np.int64, ndmin=1)
        with file.open("rb") as stream:
            found = pickles.load(stream)
        if not isinstance(found, pickles.Pickled):
            return dict(found)
        if not isinstance(found.state, dict):
            return pickles.to_array(found)
        parts = tuple(pickles.to_array(found.state[name]) for name in ("data", "indices", "indptr"))
        matrix = scipy.sparse.csr_array(parts, found.state["_shape"])
        matrix.check_format()
        return matrix
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"{file} cannot be read: {error}. Get a fresh copy of the Planetoid files."
        ) from None


def _graph_files(path: Path) -> list[Path]:
    return sorted([*path.glob("ind.*.graph"), *path.glob("raw/ind.*.graph")])


def matches(path: Path) -> bool:
    return path.is_dir() and bool(_graph_files(path))


def read(path: Path, config: DataConfig) -> RawGraph:
    check_split_index(config.split_index, 1)
    first, *others = _graph_files(path)
    if others:
        raise InputError(
            f"{path} holds both {first.name} and {others[0].name}. Give each graph its own folder."
        )
    check_read_whole(first)
    parts = ("allx", "ally", "tx", "ty", "y", "test.index", "graph")
    allx, ally, tx, ty, train_y, test, neighbours = (_load(first.with_suffix(f".{part}")) for part in parts)
    if not tx.shape[0] == len(ty) == len(test) or allx.shape[0] != len(ally) or test.min() < len(ally):
        raise InputError(f"{path}: the Planetoid files disagree on their rows. Get a fresh copy of them.")
    # Test rows are stored apart, in the order of test.index. Nodes in neither part have no data.
    placed = np.concatenate([np.arange(len(ally)), test])
    count = max(int(placed.max()) + 1, len(neighbours))
    stacked = scipy.sparse.vstack([scipy.sparse.csr_array(allx), scipy.sparse.csr_array(tx)]).tocoo()
    features = scipy.sparse.csr_array(
        (stacked.data, (placed[stacked.row], stacked.col)), (count, tx.shape[1])
    )
    one_hot, labels = np.concatenate([ally, ty]), np.full(count, np.nan)
    labels[placed] = np.where(one_hot.any(axis=1), one_hot.argmax(axis=1), np.nan)
    src = np.repeat(list(neighbours), [len(others) for others in neighbours.values()])
    dst = np.array([node for others in neighbours.values() for node in others], np.int64)
    train = len(train_y)
    splits = {"train": np.arange(train), "val": np.arange(train, min(train + _VALIDATION_NODES, len(ally)))}
    return RawGraph([Nodes(count, features)], [Edges(src, dst)], labels, splits | {"test": test})
