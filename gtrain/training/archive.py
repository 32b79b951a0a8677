"""Nested tensors and plain values in one safetensors file. Nothing in it is pickled."""

import json
import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gtrain.errors import InputError
from gtrain.files import check_format, replacing

CHECKSUM = "tensors_crc32"  # the metadata's key for `tensors_checksum`
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class DamagedError(Exception):
    """The file is cut off, or is not what was written."""


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], keep_as: Path | None = None
) -> None:
    """Stream a safetensors file. The library would copy all tensors first, or hide why a write failed."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)  # so that each is aligned
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path, keep_as) as aside, aside.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            file.write(_bytes(tensor))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata, which is checked against them if it has their checksum."""
    try:
        with safe_open(path, "pt") as file:
            # Copies, since the file may be replaced while they live.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise DamagedError(str(error)) from None
    if CHECKSUM in metadata and metadata[CHECKSUM] != tensors_checksum(tensors):
        raise DamagedError("its checksum is wrong")
    return tensors, metadata


def tensors_checksum(tensors: Mapping[str, Tensor]) -> str:
    """Return the CRC-32 of the names, types, shapes and values."""
    heads = [[name, _DTYPES.get(tensors[name].dtype), tensors[name].shape] for name in sorted(tensors)]
    return _checksum(json.dumps(heads), tensors)


def write_tree(path: Path, tree: Mapping[str, Any], version: int, keep_as: Path | None = None) -> None:
    tensors: dict[str, Tensor] = {}
    text = json.dumps(_packed(tree, "", tensors))
    metadata = {"format": str(version), "tree": text, "crc32": _checksum(text, tensors)}
    write_tensors(path, tensors, metadata, keep_as)


def read_tree(path: Path, version: int) -> dict[str, Any]:
    tensors, metadata = read_tensors(path)
    refuse_later(path, metadata, version)
    if metadata.get("crc32") != _checksum(metadata.get("tree", ""), tensors):
        raise DamagedError("its checksum is wrong")
    return _unpacked(json.loads(metadata["tree"]), tensors)


def refuse_later(path: Path, metadata: Mapping[str, str], version: int) -> None:
    """Refuse a newer format. A file without a format is left for its checksum to refuse."""
    if (found := metadata.get("format", "")).isdecimal():
        check_format(path, found, version)


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(_bytes(tensors[name]), crc)
    return f"{crc:08x}"


def _packed(value: Any, place: str, tensors: dict[str, Tensor]) -> Any:
    """Every JSON object is a tag with its content, so that tuples and keys that are not text survive."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        tensors[name := f"{len(tensors)}{place}"] = value
        return {"tensor": name}
    if isinstance(value, Mapping):
        items = [[_packed(k, place, tensors), _packed(v, f"{place}/{k}", tensors)] for k, v in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, list | tuple):
        items = [_packed(item, f"{place}/{i}", tensors) for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    raise InputError(
        f"A checkpoint cannot hold the {type(value).__name__} at {place}. Use tensors, numbers, text, "
        "lists and dicts, or set train.checkpoint_every=0."
    )


def _unpacked(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_unpacked(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "tensor":
        return tensors[content]
    items = _unpacked(content, tensors)
    return tuple(items) if tag == "tuple" else Counter(dict(items)) if tag == "counter" else dict(items)
