"""How kernels are compiled: serial, without the GIL, and cached on disk where that is possible."""

import hashlib
import logging
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])

# Stand-ins for an absent array: None would compile each kernel once more.
NO_INDEX = np.empty(0, np.int32)
NO_VALUES = np.empty(0, np.float32)

# Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz", "arcp"}}
_IMPORT = re.compile(r"^(?:from|import) (gtrain[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)


def kernel(function: Function) -> Function:
    try:
        compiled = numba.njit(cache=True, **_OPTIONS)(function)
        # numba drops a cached kernel only when its own file changes, though it holds those that it calls.
        if not numba.config.DISABLE_JIT:
            compiled._cache._cache_file._source_stamp = _source_digest(function.__module__)
    except (RuntimeError, OSError):  # nowhere to keep a cache: a read-only install and no home folder
        compiled = numba.njit(**_OPTIONS)(function)
    return cast(Function, compiled)


@cache
def _source_digest(module: str) -> str:
    """Return a digest of a module's text and of all of gtrain that it imports, directly or not."""
    texts, waiting = {}, [module]
    while waiting:
        if (name := waiting.pop()) not in texts:
            texts[name], imported = _source(name)
            waiting += [other for other in imported if other in sys.modules]
    return hashlib.sha256(b"".join(texts[name] for name in sorted(texts))).hexdigest()


@cache
def _source(module: str) -> tuple[bytes, list[str]]:
    """Return the digest of a loaded module's file, and the dotted names that it imports from gtrain."""
    text = Path(getattr(sys.modules.get(module), "__file__", None) or "").read_bytes()
    imported = []
    for package, names in _IMPORT.findall(text.decode(errors="replace")):
        imported += [package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))]
    return hashlib.sha256(text).digest(), imported


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """Logs one notice when numba first compiles a kernel of gtrain's."""

    said = False

    def on_start(self, compilation: Any) -> None:
        module = getattr(compilation.data["dispatcher"].py_func, "__module__", None) or ""
        if not self.said and module.startswith("gtrain."):
            self.said = True
            logging.getLogger("gtrain").warning("Compiling kernels for this machine; later runs reuse them.")

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())
