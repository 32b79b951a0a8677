"""Pickled arrays, read as data: nothing that a pickle names is ever called."""

import collections
import pickle
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch


class Pickled:
    """Stands in for a pickled array, dtype or matrix, and only keeps what the pickle says of it."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _rebuild(kind: Any, *_: Any) -> Pickled:
    return Pickled()


def _latin1(text: str, _: str) -> bytes:
    return text.encode("latin1")  # how Python 3 writes bytes into an old pickle


_STAND_INS = {
    "encode": _latin1,
    "_reconstruct": Pickled,
    "ndarray": Pickled,
    "dtype": Pickled,
    "csr_matrix": Pickled,
    "_reconstructor": _rebuild,
    "object": Pickled,
    "defaultdict": collections.defaultdict,
    "list": list,
}
_HOMES = ("numpy", "scipy", "collections", "builtins", "__builtin__", "copy_reg", "copyreg", "_codecs")


class _DataOnly(pickle.Unpickler):
    """An unpickler that builds only stand-ins and plain containers."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in _HOMES or name not in _STAND_INS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and gtrain runs no code from data")
        return _STAND_INS[name]


def load(stream: IO[bytes]) -> Any:
    return _DataOnly(stream, encoding="latin1").load()


def load_torch(file: Path) -> Any:
    """Return what `torch.save` wrote. Its loader of weights makes only tensors and our stand-ins."""
    homes = ("numpy.core.multiarray", "numpy._core.multiarray")  # of numpy 1 and 2
    names = ["numpy.ndarray", "numpy.dtype", *(f"{h}.{n}" for h in homes for n in ("_reconstruct", "scalar"))]
    with torch.serialization.safe_globals([(Pickled, name) for name in names]):
        return torch.load(file, "cpu", weights_only=True)


def to_array(pickled: Pickled) -> Any:
    _, shape, kind, fortran, data = pickled.state
    dtype = np.dtype(kind.state[1] + kind.arguments[0])
    data = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C").copy()
