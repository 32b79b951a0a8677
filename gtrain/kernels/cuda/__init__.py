"""Triton kernels. They are optional: each has a plain-torch twin, which stands in where Triton cannot run.

Only the modules beside this one import Triton, and they are imported on first use.
"""

import importlib
import importlib.util
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from gtrain.kernels import backend

OPTIONS = {"enable_fp_fusion": True}  # of every launch; left unsaid, some versions warn
_failures: list[str] = []


class KernelError(RuntimeError):
    """Triton failed, and is now off. The same work will succeed on the twins."""


def usable(device: torch.device) -> bool:
    return backend.chosen() == "auto" and not _failures and _is_present(device)


@cache
def _is_present(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None


def attempt(name: str, device: torch.device, *arguments: Any) -> Any:
    """Return what the function `name`, as in `draw.uniform`, gives. None means that its twin must run."""
    if not usable(device):
        return None
    module, function = name.split(".")
    try:
        with guarded(device):
            return getattr(importlib.import_module(f"{__name__}.{module}"), function)(*arguments)
    except KernelError:
        return None


@contextmanager
def guarded(device: torch.device) -> Iterator[None]:
    """Launch kernels on `device`. If that fails, as it does without a C compiler, turn Triton off."""
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's errors share no base class
        _failures.append(reason := f"{type(error).__name__}: {str(error).strip()[:200]}")
        logging.getLogger("gtrain").warning(
            f"Triton's kernels cannot run, so slower ones in plain torch stand in. {' '.join(reason.split())}"
        )
        raise KernelError(reason) from error
