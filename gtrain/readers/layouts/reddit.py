"""Reddit (Hamilton et al. 2017), as the two npz files that DGL and PyG download."""

from dataclasses import replace
from pathlib import Path

from gtrain.graph.build.raw import RawGraph
from gtrain.readers import arrays
from gtrain.readers.config import DataConfig
from gtrain.readers.files import need
from gtrain.readers.layouts.npz import open_npz, read_sparse

FILES = ("reddit_data.npz", "reddit_graph.npz")
_ROLES = {"train_mask": 1, "val_mask": 2, "test_mask": 3}


def matches(path: Path) -> bool:
    return (path / "reddit_data.npz").is_file()


def read(path: Path, config: DataConfig) -> RawGraph:
    found = {"adj": read_sparse(need(path, "reddit_graph.npz"))}
    with open_npz(path / "reddit_data.npz") as stored:
        found |= {"x": stored["feature"], "y": stored["label"]}
        roles = stored["node_types"]
        found |= {key: roles == role for key, role in _ROLES.items()}
    raw = arrays.read(found, config.split_index)
    return replace(raw, edges=[replace(raw.edges[0], weight=None)])
