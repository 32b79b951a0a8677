"""Datasets known by name: the demo graph of digits, and others that are downloaded once into the cache."""

import http.client
import logging
import os
import shutil
import tempfile
import urllib.request
import zipfile
from pathlib import Path

from gtrain.errors import InputError
from gtrain.files import cache_home
from gtrain.graph.build.raw import RawGraph
from gtrain.readers import arrays, zips
from gtrain.readers.files import with_bar

log = logging.getLogger("gtrain")

_PLANETOID = "https://github.com/kimiyoung/planetoid/raw/master/data"
_PLANETOID_PARTS = ("allx", "ally", "tx", "ty", "y", "test.index", "graph")
_OGB = "https://snap.stanford.edu/ogb/data/nodeproppred"
_HETEROPHILOUS = "https://github.com/yandex-research/heterophilous-graphs/raw/main/data"
# Where each is published, and its files there.
DATASETS: dict[str, tuple[str, list[str]]] = {
    **{
        name: (_PLANETOID, [f"ind.{name}.{part}" for part in _PLANETOID_PARTS])
        for name in ("cora", "citeseer", "pubmed")
    },
    **{f"ogbn-{name}": (_OGB, [f"{name}.zip"]) for name in ("arxiv", "products", "mag")},
    **{
        name: (_HETEROPHILOUS, [f"{name.replace('-', '_')}.npz"])
        for name in ("roman-empire", "amazon-ratings", "minesweeper", "tolokers", "questions")
    },
    "reddit": ("https://data.dgl.ai/dataset", ["reddit.zip"]),
}
_PATIENCE = 30  # seconds of silence from the server
DIGITS = "digits"
_NEIGHBOURS = 8
_DARKEST = 16


def is_name(text: str) -> bool:
    return text == DIGITS or text.lower() in DATASETS


def fetch(name: str) -> Path:
    """Return the dataset's folder in the cache. It appears whole or not at all."""
    home, files = DATASETS[name := name.lower()]
    if (folder := cache_home() / "datasets" / name).is_dir():
        return folder
    home = (os.environ.get("GTRAIN_MIRROR") or home).rstrip("/")
    log.info(f"Downloading {name} from {home} into {folder}.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        aside = tempfile.TemporaryDirectory(".partial", f".{name}.", folder.parent)
    except OSError as error:
        raise InputError(
            f"{folder} cannot be written ({error.strerror}). Set GTRAIN_CACHE to another folder."
        ) from None
    with aside:
        (fetched := Path(aside.name) / name).mkdir()
        for file in files:
            _download(f"{home}/{file}", fetched / file, name)
        inside = list(fetched.iterdir())
        try:
            (inside[0] if len(inside) == 1 and inside[0].is_dir() else fetched).rename(folder)
        except OSError:
            if not folder.is_dir():  # or else another process was quicker
                raise
    return folder


def _download(url: str, file: Path, name: str) -> None:
    try:
        with urllib.request.urlopen(url, timeout=_PATIENCE) as response, file.open("wb") as out:
            size = int(response.headers.get("Content-Length") or 0)
            if response.headers.get_content_type() == "text/html":
                raise ValueError("the server sent a web page")
            with with_bar(response, size, f"Downloading {file.name}") as counted:
                shutil.copyfileobj(counted, out)
            if out.tell() < size:
                raise ValueError(f"it ended after {out.tell():,} of {size:,} bytes")
        if file.suffix == ".zip":
            zips.extract(file, file.parent)
            file.unlink()
    except (OSError, ValueError, http.client.HTTPException, zipfile.BadZipFile) as error:
        raise InputError(
            f"{name} could not be downloaded from {url}: {getattr(error, 'reason', error)}. "
            "If this machine is "
            "offline, download and unpack it elsewhere, and give its folder in place of the name."
        ) from None


def read_digits() -> RawGraph:
    """Return scikit-learn's 8 x 8 digits, each joined to its nearest neighbours."""
    from sklearn.datasets import load_digits
    from sklearn.neighbors import kneighbors_graph

    images, labels = load_digits(return_X_y=True)
    return arrays.read({"adj_t": kneighbors_graph(images, _NEIGHBOURS), "x": images / _DARKEST, "y": labels})
