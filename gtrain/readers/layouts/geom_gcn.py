"""Geom-GCN's text files (Pei et al. 2020), in which WebKB, Actor, Chameleon and Squirrel are published."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from gtrain.arrays import Array
from gtrain.errors import InputError
from gtrain.graph.build.arrays import check_width
from gtrain.graph.build.raw import RawGraph
from gtrain.readers import arrays
from gtrain.readers.config import DataConfig
from gtrain.readers.files import check_read_whole, find, need, open_text
from gtrain.readers.layouts.npz import open_npz

_NODES, _EDGES = "out1_node_feature_label.txt", "out1_graph_edges.txt"
_SPLITS = "_split_*_*.npz"
FILES = (f"{_NODES}*", f"{_EDGES}*", f"*{_SPLITS}")


def matches(path: Path) -> bool:
    return bool(find(path, _NODES))


def read(path: Path, config: DataConfig) -> RawGraph:
    nodes, edges = need(path, _NODES), need(path, _EDGES)
    check_read_whole(nodes, edges)
    features, labels = _nodes(nodes)
    pairs = [_numbers(fields, np.int64, where) for where, fields in _rows(edges, 2)]
    found = {"edge_index": np.reshape(pairs, (-1, 2)).T, "x": features, "y": labels}
    return arrays.read(found | _masks(path, config.split_index))


def _rows(file: Path, width: int) -> Iterator[tuple[str, list[str]]]:
    with open_text(file) as stream:
        for number, line in enumerate(stream, 1):
            if not line.strip() or line.startswith("node_id"):
                continue
            where, fields = f"{file}, row {number}", line.rstrip("\n").split("\t")
            if len(fields) != width:
                raise InputError(f"{where} has {len(fields)} fields, not {width}. Is the file cut off?")
            yield where, fields


def _numbers(texts: list[str], dtype: Any, where: str) -> Array:
    try:
        return np.array(texts, dtype)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{where} must hold numbers ({error}). Correct it.") from None


def _nodes(file: Path) -> tuple[Any, Array]:
    """Where the header states the last feature's number, as Actor's does, a row lists the features it has."""
    with open_text(file) as stream:
        last = re.search(r"feature_amount:(\d+)", stream.readline())
    ids, rows, labels = [], list[Array](), []
    for where, (node, features, label) in _rows(file, 3):
        ids.append(_numbers([node], np.int64, where)[0])
        labels.append(_numbers([label.strip() or "nan"], np.float64, where)[0])
        rows.append(
            _numbers(features.split(",") if features else [], np.int64 if last else np.float32, where)
        )
        if last and not ((rows[-1] >= 0) & (rows[-1] <= int(last[1]))).all():
            raise InputError(f"{where} names a feature outside 0 to {last[1]}, which the header states.")
        if not last and len(rows[-1]) != len(rows[0]):
            raise InputError(f"{where} has {len(rows[-1]):,} features, not {len(rows[0]):,}. Correct it.")
    if not ids or sorted(ids) != list(range(len(ids))):
        raise InputError(f"{file} must have one row for each node, numbered from 0. Is it cut off?")
    order = np.argsort(ids)
    if not last:
        return np.stack(rows)[order], np.array(labels)[order]
    check_width(width := int(last[1]) + 1, f"The features in {file}")
    rows = [np.unique(rows[number]) for number in order]
    indices, indptr = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    matrix = scipy.sparse.csr_array((np.ones(len(indices), np.float32), indices, indptr), (len(ids), width))
    return matrix, np.array(labels)[order]


def _masks(path: Path, index: int) -> dict[str, Array]:
    """PyG keeps the splits beside the graph, and the authors in `splits/`, two folders up."""
    own = path.resolve()
    files = sorted(path.glob(f"*{_SPLITS}")) or sorted(own.parent.parent.glob(f"splits/{own.name}{_SPLITS}"))
    if not files:
        arrays.check_split_index(index, 1)
        return {}
    if len(chosen := [file for file in files if file.stem.endswith(f"_{index}")]) != 1:
        raise InputError(
            f"data.split_index={index}, and {files[0].parent} has {len(chosen)} files of that split. "
            "Keep one file for each split of this graph, or choose another."
        )
    with open_npz(chosen[0]) as stored:
        return {key: stored[key] for key in ("train_mask", "val_mask", "test_mask")}
