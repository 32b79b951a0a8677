"""The device, the precision and the back end that work runs with."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from gtrain.errors import unknown
from gtrain.graph.graph import Graph
from gtrain.kernels.backend import Backend, using
from gtrain.memory import usage
from gtrain.memory.transfer import present

Precision = Literal["auto", "fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NODES_FOR_BF16 = 50_000  # below this an epoch is short, and the casts cost what the products save


@contextmanager
def running_with(backend: Backend, memory: int | None, device: torch.device) -> Iterator[None]:
    """Put the keys `backend` and `memory` in force. Each entry point does so once, around all its work."""
    with using(backend), usage.bounded(memory, device):
        yield


def find_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, number = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (number and not number.isdigit()):
        raise unknown("device", name, ["auto", "cpu", "cuda"])
    return present(name)


def find_precision(name: str, device: torch.device, graph: Graph, own_module: bool = False) -> str:
    if name != "auto":
        return name
    if own_module:  # it may not have been written for mixed precision
        return "fp32"
    return "bf16" if graph.num_nodes >= _NODES_FOR_BF16 and _has_native_bf16(device) else "fp32"


def _has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    from llvmlite.binding import get_host_cpu_features

    features = get_host_cpu_features()
    return bool(features.get("avx512bf16") or features.get("amx-bf16"))
