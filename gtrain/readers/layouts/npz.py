"""One `.npz` file: CSR parts (Shchur et al. 2018), pairs and masks (Platonov et al. 2023), or PyG's."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from gtrain.arrays import Array
from gtrain.errors import InputError
from gtrain.graph.build.raw import RawGraph
from gtrain.graph.mapped import read_header
from gtrain.memory import spill
from gtrain.memory.chunks import converted, pieces_of
from gtrain.readers import attributes, zips
from gtrain.readers.config import DataConfig
from gtrain.readers.files import reading, the_only

FILES = ("*.npz",)
_SPELLINGS = {
    "edge_index": ("edge_index", "edges"),
    "adj": ("adj_matrix", "adj"),
    "x": ("x", "attr_matrix", "attr", "node_features", "features"),
    "y": ("y", "labels", "node_labels", "label", "target"),
}
_CSR_PARTS = ("data", "indices", "indptr", "shape")


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(path.glob("[!.]*.npz"))
    return [path] if path.suffix.lower() == ".npz" or zips.kind_of(path) == zips.NPZ else []


def matches(path: Path) -> bool:
    return bool(_files(path))


def read(path: Path, config: DataConfig) -> RawGraph:
    file = the_only(_files(path))
    with open_npz(file) as stored:
        ids, classes = _texts(stored, "node_names"), _texts(stored, "class_names")
        named = _attributes(stored, str(file))
        named.used |= {"node_names", "class_names"}
        raw = attributes.read(named, config, _SPELLINGS)
    if ids and len(set(ids)) == len(ids) == raw.nodes[0].count:
        raw = replace(raw, nodes=[replace(raw.nodes[0], ids=ids)])
    return replace(raw, classes=None if config.label in set(named.shapes) - {*_SPELLINGS["y"]} else classes)


def _attributes(stored: "_Archive", source: str) -> attributes.Attributes:
    """The parts of a CSR matrix, such as `adj_indptr` or `adj_matrix.indptr`, go by one name."""
    starts = {name[:-7]: name[:-6] for name in stored if name.endswith(("_indptr", ".indptr"))}
    starts = {name: start for name, start in starts.items() if all(start + p in stored for p in _CSR_PARTS)}
    parts = {start + part for start in starts.values() for part in _CSR_PARTS}
    shapes = {name: stored.shape(name) for name in stored if name not in parts}
    shapes |= {name: tuple(stored[f"{start}shape"].tolist()) for name, start in starts.items()}
    return attributes.Attributes(
        source, shapes, lambda name: _compressed(stored, starts[name]) if name in starts else stored[name]
    )


class _Archive(Mapping[str, Array]):
    """The arrays of an `.npz` file, by name. One that does not fit in memory is unpacked to disk."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def shape(self, name: str) -> tuple[int, ...]:
        with self._archive.open(self._members[name]) as stream:
            return read_header(stream)[0]

    def __getitem__(self, name: str) -> Array:
        with self._archive.open(member := self._members[name]) as stream:
            shape, fortran, dtype = read_header(stream)
            if dtype.hasobject:
                raise ValueError(f"{name} is a pickle, which gtrain does not run")
            if math.prod(shape) * dtype.itemsize != member.file_size - stream.tell():
                raise EOFError(f"{name} is not of the size that it states")
            flat = spill.zeros(math.prod(shape), dtype)
            for part in pieces_of(flat):
                flat[part] = np.frombuffer(stream.read(flat[part].nbytes), dtype)
        return flat.reshape(shape, order="F" if fortran else "C")


@contextmanager
def open_npz(file: Path) -> Iterator[_Archive]:
    with reading(file), zipfile.ZipFile(file) as archive:
        try:
            yield _Archive(archive)
        except InputError as error:
            raise InputError(str(error) if str(file) in str(error) else f"{file}: {error}") from None
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} cannot be read ({error}). Save it again, as plain arrays.") from None


def read_sparse(file: Path) -> Any:
    """Return what `scipy.sparse.save_npz` wrote, or the one array of the file."""
    with open_npz(file) as stored:
        if len(stored) == 1:
            return next(iter(stored.values()))
        if (form := stored["format"].astype(str).item()) in ("csr", "csc"):
            return _compressed(stored, "", form)
        if form == "coo" and "row" in stored:
            return scipy.sparse.coo_array(
                (stored["data"], (stored["row"], stored["col"])), tuple(stored["shape"])
            )
        return scipy.sparse.csr_array(scipy.sparse.load_npz(file))


def _compressed(stored: Mapping[str, Any], start: str, form: str = "csr") -> Any:
    data, indices, indptr = (stored[start + part] for part in ("data", "indices", "indptr"))
    kind = np.result_type(indices, indptr, np.int32)  # or scipy would convert them, in memory
    parts = data, converted(indices, kind), converted(indptr, kind)
    matrix = getattr(scipy.sparse, f"{form}_array")(parts, tuple(stored[f"{start}shape"]))
    matrix.check_format()
    return matrix


def _texts(stored: Mapping[str, Any], key: str) -> list[str] | None:
    try:
        return [text.strip() for text in stored[key].astype(str).tolist()]
    except (KeyError, ValueError):  # absent, or pickled: names are not worth running code for
        return None
