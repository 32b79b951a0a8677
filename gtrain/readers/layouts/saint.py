"""GraphSAINT's layout (Zeng et al. 2020). `data.inductive` does the job of `adj_train.npz`."""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gtrain.errors import InputError
from gtrain.graph.build.arrays import to_numpy
from gtrain.graph.build.raw import RawGraph
from gtrain.graph.mapped import open_npy
from gtrain.memory import spill
from gtrain.readers import arrays
from gtrain.readers.config import DataConfig
from gtrain.readers.files import check_read_whole, find, need, open_text, read_json
from gtrain.readers.layouts.npz import read_sparse

log = logging.getLogger("gtrain")

FILES = ("adj_full.npz", "adj_train.npz", "feats.npy", "class_map.json*", "role.json*")
_ROLES = {"tr": "train_idx", "va": "val_idx", "te": "test_idx"}
_BLOCK = 1 << 20  # characters
_UP_TO_LAST_KEY = re.compile(r'(.*),\s*(?=")', re.DOTALL)


def matches(path: Path) -> bool:
    return (path / "adj_full.npz").is_file()


def read(path: Path, config: DataConfig) -> RawGraph:
    adjacency = read_sparse(path / "adj_full.npz")
    found = {"adj": adjacency, "num_nodes": adjacency.shape[0]}
    if (path / "feats.npy").is_file():
        found["x"] = open_npy(path / "feats.npy")
    if config.needs_labels or find(path, "class_map.json"):
        found["y"] = _labels(need(path, "class_map.json"), adjacency.shape[0])
    if file := find(path, "role.json"):
        check_read_whole(file)
        roles = read_json(file)
        if not isinstance(roles, dict) or not roles or not set(roles) <= set(_ROLES):
            raise InputError(f"{file} must map 'tr', 'va' and 'te' to lists of nodes.")
        found |= {_ROLES[role]: to_numpy(nodes, str(file)) for role, nodes in roles.items()}
    if config.for_training and (path / "adj_train.npz").is_file():
        if config.inductive:
            log.info("adj_train.npz is not used: data.inductive hides the validation and test nodes instead.")
        else:
            log.warning(
                f"{path / 'adj_train.npz'} is not used, so training sees the validation and test nodes. "
                "GraphSAINT's published scores are inductive: set data.inductive=true to compare with them."
            )
    return arrays.read(found, config.split_index)


def _labels(file: Path, count: int) -> Any:
    labels = None
    try:
        for classes in _parts_of_map(file):
            nodes, values = np.array(list(classes), np.int64), np.array(list(classes.values()), np.float32)
            if labels is None:
                labels = spill.zeros((count, *values.shape[1:]), np.float32)
                labels[:] = np.nan
            if len(outside := nodes[(nodes < 0) | (nodes >= count)]):
                raise InputError(
                    f"{file} names node {outside[0]}, but adj_full.npz has nodes 0 to {count - 1}."
                )
            labels[nodes] = values.reshape(len(nodes), *labels.shape[1:])
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError, OverflowError):
        raise InputError(
            f"{file} must be JSON that maps each node's number to a class number, or to a list of 0 and 1. "
            "Is the file cut off?"
        ) from None
    return labels


def _parts_of_map(file: Path) -> Iterator[Any]:
    """Read a JSON object whose only texts are its keys, some entries at a time."""
    with open_text(file) as stream:
        text = stream.read(_BLOCK)
        while block := stream.read(_BLOCK):
            if whole := _UP_TO_LAST_KEY.match(text):
                yield json.loads(whole[1] + "}")
                text = "{" + text[whole.end() :]
            text += block
    yield json.loads(text)
