"""A run's split and training labels, which later data can neither change nor add to."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from gtrain.arrays import Array
from gtrain.files import replacing
from gtrain.graph.build.splits import SPLITS
from gtrain.graph.graph import Graph
from gtrain.models import label_inputs

_SAMPLE_EDGES = 200
_ON_DISK = {"sample_edges": "landmarks"}  # fields that the file knows by another name


@dataclass(frozen=True, eq=False)
class TrainingSplit:
    """What a run keeps of its examples, with nodes numbered as in the training graph.

    In the methods, `places` has each of those nodes' number in another graph, or -1.
    """

    train: Array
    val: Array
    test: Array
    labels: Array  # of the training nodes only
    folds: Array  # for each training node, the pass that hides its label
    commonest: Array  # the majority baseline's answer
    sample_edges: Array  # a few edges as (source, destination), to know the graph again by

    @classmethod
    def of(cls, graph: Graph) -> "TrainingSplit":
        train, val, test = (graph.splits[name] for name in SPLITS)
        labels, folds = graph.labels[train], label_inputs.assign_folds(graph)[train]
        return cls(train, val, test, labels, folds, graph.examples.majority, _sample_edges(graph))

    def save(self, path: Path) -> None:
        arrays = {_ON_DISK.get(name, name): np.ascontiguousarray(array) for name, array in vars(self).items()}
        with replacing(path) as aside:
            aside.write_bytes(save(arrays, {"crc32": _checksum(arrays)}))

    @classmethod
    def load(cls, path: Path) -> "TrainingSplit":
        with safe_open(path, "np") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata()  # a run of format 1 has none
        if metadata and metadata.get("crc32") != _checksum(arrays):
            raise ValueError("its checksum is wrong")
        names = {stored: name for name, stored in _ON_DISK.items()}
        return cls(**{names.get(name, name): array for name, array in arrays.items()})

    def edges_kept(self, graph: Graph, places: Array) -> list[bool]:
        """Tell for each sample edge between nodes of `graph` whether it is still an edge."""
        ends = places[self.sample_edges]
        found = ends[(ends >= 0).all(axis=1)]
        return [src in graph.indices[graph.indptr[dst] : graph.indptr[dst + 1]] for src, dst in found]

    def apply_to(self, graph: Graph, places: Array) -> tuple[Graph, Array]:
        """Return `graph` with this split and no labels but these, and each target node's fold or -1."""
        moved = {name: places[getattr(self, name)] for name in SPLITS}
        train, found = moved["train"], moved["train"] >= 0
        labels = np.full_like(graph.labels, graph.examples.kind.unknown)
        folds = np.full(graph.target.count, -1, np.int8)
        labels[train[found]], folds[train[found]] = self.labels[found], self.folds[found]
        splits = {name: np.sort(nodes[nodes >= 0]) for name, nodes in moved.items()}
        return replace(graph, labels=labels, splits=splits), folds


def _checksum(arrays: Mapping[str, Array]) -> str:
    crc = 0
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), crc)
        crc = zlib.crc32(array.reshape(-1).data, crc)
    return f"{crc:08x}"


def _sample_edges(graph: Graph) -> Array:
    edges = np.random.default_rng(0).choice(
        graph.num_edges, min(_SAMPLE_EDGES, graph.num_edges), replace=False
    )
    ends = np.column_stack([graph.indices[edges], np.searchsorted(graph.indptr, edges, side="right") - 1])
    return ends[ends[:, 0] != ends[:, 1]]
