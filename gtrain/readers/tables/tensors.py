"""Arrow columns of tensors, nested lists and Spark's vectors, as one flat list a cell."""

from typing import Any

import numpy as np
import pyarrow as pa

from gtrain.graph.build.arrays import check_width
from gtrain.memory.arena import need
from gtrain.memory.arrow import offsets_of

_SPARK_VECTOR = ["type", "size", "indices", "values"]


def flattened(values: Any) -> Any:
    """Any other column is returned as it is."""
    kind = values.type
    if pa.types.is_struct(kind) and [field.name for field in kind] == _SPARK_VECTOR:
        return _from_spark(values.to_pylist())
    if isinstance(kind, pa.BaseExtensionType) and _is_list(kind.storage_type):
        kind = kind.storage_type
    elif not (_is_list(kind) and _is_list(kind.value_type)):
        return values
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    lists = getattr(values, "storage", values).cast(pa.large_list(kind.value_type))
    while _is_list(lists.type.value_type):
        inner = lists.values.cast(pa.large_list(lists.type.value_type.value_type))
        offsets = pa.array(offsets_of(inner)[offsets_of(lists)])
        lists = pa.LargeListArray.from_arrays(offsets, inner.values, mask=lists.is_null())
    return lists


def _is_list(kind: Any) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _from_spark(cells: list[Any]) -> Any:
    """A sparse vector has a size and indices, and a dense one only values."""
    width = max((cell["size"] or 0 for cell in cells if cell), default=0)
    check_width(width, "A column of sparse vectors")
    need(16 * width * len(cells), "Filling in a column of sparse vectors")
    rows = []
    for cell in cells:
        row = cell and cell["values"]
        if cell and cell["size"] is not None:
            row = np.zeros(cell["size"])
            try:
                row[cell["indices"]] = cell["values"]
            except (IndexError, ValueError, TypeError):
                raise pa.ArrowInvalid("a sparse vector does not fit its size") from None
        rows.append(row)
    return pa.array(rows, pa.large_list(pa.float64()))
