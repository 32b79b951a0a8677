"""A folder of `.npy` files, each named after the array that it holds."""

from pathlib import Path

from gtrain.graph.build.raw import RawGraph
from gtrain.graph.mapped import open_npy, read_header
from gtrain.readers import attributes
from gtrain.readers.config import DataConfig

FILES = ("*.npy",)


def matches(path: Path) -> bool:
    return (path / "edge_index.npy").is_file()


def read(path: Path, config: DataConfig) -> RawGraph:
    shapes = {file.stem: _shape(file) for file in sorted(path.glob("[!.]*.npy"))}
    named = attributes.Attributes(str(path), shapes, lambda name: open_npy(path / f"{name}.npy"))
    return attributes.read(named, config)


def _shape(file: Path) -> attributes.Shape:
    try:
        with file.open("rb") as stream:
            return read_header(stream)[0]
    except (OSError, ValueError, EOFError):  # which matters only if the array is used
        return ()
