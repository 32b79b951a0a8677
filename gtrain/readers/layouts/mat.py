"""A MATLAB file (up to version 7) with an adjacency matrix, labels and features as its variables."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from gtrain.errors import InputError
from gtrain.graph.build.raw import RawGraph
from gtrain.readers import attributes, signatures
from gtrain.readers.columns.column import some
from gtrain.readers.config import DataConfig
from gtrain.readers.files import check_read_whole, first_bytes, format_of, open_bytes, suffix, the_only

FILES = ("*.mat",)
KEYS = (*attributes.KEYS, "relation_column")
_EDGES = ("network", "Network", "A", "adj", "Adj", "adjacency", "W", "net", "homo", "Problem.A", "edge_index")
_LABELS = ("group", "Label", "label", "labels", "Labels", "gnd", "y", "Y")
_FEATURES = (
    "Attributes",
    "attributes",
    "attrb",
    "features",
    "Features",
    "feature",
    "fea",
    "node_feat",
    "X",
    "x",
)


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(path.glob("[!.]*.mat"))
    head = first_bytes(path, signatures.HEAD)
    is_version_4 = suffix(path) == ".mat" and b"\0" in head[:4]  # which has no signature
    return [path] if is_version_4 or format_of(path) == signatures.MATLAB else []


def matches(path: Path) -> bool:
    return bool(_files(path))


def read(path: Path, config: DataConfig) -> RawGraph:
    file = the_only(_files(path))
    named = attributes.Attributes.of(str(file), _variables(file))
    named.of_other_edges = "{source}#{name} takes the edges from another variable."
    edges = _edge_variable(named, config.relation_column)
    shape = named.shapes[edges]
    is_matrix = edges != "edge_index" and len(shape) == 2 and shape[0] == shape[1]
    spellings = {"edge_index": (), "adj": (), "adj_t": (), "x": _FEATURES, "y": _LABELS}
    spellings["adj" if is_matrix else "edge_index"] = (edges,)
    found = named.edge_arrays(config, spellings) | named.node_arrays(config, spellings)
    if "y" not in found and config.needs_labels:
        raise InputError(f"{file} has no 'group' or 'Label'. Name the labels with --label. {_listing(named)}")
    if is_matrix:
        found.setdefault("num_nodes", shape[0])
    elif 2 not in shape:
        raise InputError(
            f"{file}: {edges!r} has the shape {shape}, and is no square matrix or list of pairs."
        )
    rows = (named.shapes[name][0] for name in named.used if name in (*_FEATURES, *_LABELS, config.label))
    count = int(found.get("num_nodes") or next(rows, 0))
    _count_from_zero(found, ["edge_index"], count, file)
    indices = [key for key in found if key.endswith("_idx")]
    if config.resplit:
        found = {key: value for key, value in found.items() if key not in indices}
    _count_from_zero(found, indices, count, file)
    return attributes.assembled(named, found, config)


def _variables(file: Path) -> dict[str, Any]:
    from scipy.io import loadmat

    signatures.check_format_is_read(file, first_bytes(file, signatures.HEAD))
    check_read_whole(file)
    with open_bytes(file) as stream:
        try:
            return _flat(loadmat(stream, simplify_cells=True))
        except MemoryError:
            raise
        except Exception as error:  # a damaged file can raise nearly anything
            raise InputError(
                f"{file} is a MATLAB file, but cut off or damaged ({error}). Copy it again."
            ) from None


def _flat(variables: Mapping[str, Any], start: str = "") -> dict[str, Any]:
    """A struct's fields go by names such as `Problem.A`."""
    found: dict[str, Any] = {}
    for name, value in variables.items():
        if isinstance(value, dict):
            found |= _flat(value, f"{start}{name}.")
        elif scipy.sparse.issparse(value):
            if value.format == "csc":
                value.check_format()
            found[start + name] = value.toarray().ravel() if 1 in value.shape else value
        elif not name.startswith("__"):
            is_text = isinstance(value, np.ndarray) and value.dtype.kind == "U"
            found[start + name] = np.char.rstrip(value) if is_text else value  # MATLAB pads rows of text
    return found


def _edge_variable(named: attributes.Attributes, asked: str | None) -> str:
    if asked:
        if asked not in named.shapes:
            raise InputError(f"{named.source} has no variable {asked!r}. {_listing(named)}")
        return asked
    square = [name for name, shape in named.shapes.items() if len(shape) == 2 and shape[0] == shape[1]]
    if usual := named.first(*(name for name in _EDGES if name in square or name == "edge_index")):
        return usual
    if len(square) != 1:
        hint = f"Choose one, as in {named.source}#{square[0]}." if square else "Add the adjacency matrix."
        raise InputError(f"{named.source} has {len(square)} square matrices. {hint} {_listing(named)}")
    return square[0]


def _listing(named: attributes.Attributes) -> str:
    sizes = (f"{name} ({' x '.join(map(str, shape))})" for name, shape in named.shapes.items() if shape)
    return f"Its variables are {some(sizes, 20)}."


def _count_from_zero(found: dict[str, Any], keys: list[str], count: int, file: Path) -> None:
    """MATLAB counts nodes from 1 and Python from 0. The first node or the last shows which wrote these."""
    given = {key: np.atleast_1d(found[key]) for key in keys if key in found}
    given = {key: nodes for key, nodes in given.items() if math.prod(nodes.shape)}
    if not given:
        return
    if any(nodes.dtype.kind not in "iuf" or (nodes % 1).any() for nodes in given.values()):
        raise InputError(f"{file}: {some(given)} must hold whole node numbers.")
    first = 1 if min(nodes.min() for nodes in given.values()) > 0 else 0
    if first and max(nodes.max() for nodes in given.values()) < count:
        raise InputError(
            f"{file}: {some(given)} may count nodes from 0 or from 1. "
            "Save edges as a square matrix, and a split as train_mask, val_mask and test_mask."
        )
    found |= {key: nodes.astype(np.int64) - first for key, nodes in given.items()}
