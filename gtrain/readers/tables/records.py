"""Python objects as tables: JSON, JSON Lines and dicts."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gtrain.errors import InputError
from gtrain.memory import limit
from gtrain.memory.arrow import CHUNK_BYTES, SpilledBatches, check_reader_room
from gtrain.readers.columns.column import TEXT, to_array
from gtrain.readers.files import open_bytes, open_text, read_json
from gtrain.readers.tables.table import Table

_AS_TYPED: dict[str, Any] = dict.fromkeys(
    ("parse_int", "parse_float", "parse_constant"), str
)  # no lost digit
_OBJECT_BYTES = 20  # of memory, for each byte of JSON
_LISTS = pa.large_list(TEXT)


def read_whole_json(file: Path, **options: Any) -> Any:
    if limit.bound() is not None:
        with open_bytes(file) as stream:
            size = stream.seek(0, 2)
        check_reader_room(_OBJECT_BYTES * size, f"Reading {file} (whole, unlike JSON Lines or CSV)")
    return read_json(file, **options)


def read_json_list(file: Path) -> Table:
    return from_records(dict(enumerate(read_whole_json(file, **_AS_TYPED), 1)), str(file))


def read_json_lines(file: Path, encoding: str | None) -> Iterator[Table]:
    """Yield chunks with the same columns. They are queued until the end, as any line may add a field."""
    queue, fields, kinds = SpilledBatches(), list[list[str]](), dict[str, Any]()
    for records in _chunks_of_lines(file, encoding):
        part = from_records(records, str(file))
        queue.add([pa.array(part.rows), *part.columns.values()])
        fields.append(list(part.columns))
        kinds |= {name: values.type for name, values in part.columns.items() if kinds.get(name) != _LISTS}
    for names, (rows, *arrays) in zip(fields, queue, strict=True):
        found = dict(zip(names, arrays, strict=True))
        columns = {
            name: _as_kind(found.get(name, pa.nulls(len(rows), kind)), kind) for name, kind in kinds.items()
        }
        yield Table(str(file), columns, to_array(rows))


def _chunks_of_lines(file: Path, encoding: str | None) -> Iterator[dict[int, Any]]:
    decoder, row = json.JSONDecoder(**_AS_TYPED), 0
    with open_text(file, encoding) as stream:
        while lines := stream.readlines(CHUNK_BYTES):
            records = {}
            for line in lines:
                row += 1
                try:
                    if line.strip():
                        records[row] = decoder.decode(line)
                except json.JSONDecodeError as error:
                    if line.strip() == "{":
                        raise InputError(
                            f"{file} is JSON with an object over several lines, which is no table. "
                            "Give a list of objects, or one object a line."
                        ) from None
                    raise InputError(
                        f"{file}, row {row} is no whole JSON object ({error.msg}). "
                        "Is the file cut off? Give one object a line."
                    ) from None
            yield records


def _as_kind(values: Any, kind: Any) -> Any:
    return values if values.type == kind else pa.array([v and [v] for v in values.to_pylist()], kind)


def from_records(records: Mapping[int, Any], source: str) -> Table:
    """Return the table of dicts, each under its row number."""
    for row, record in records.items():
        if not isinstance(record, Mapping):
            raise InputError(f"{source}, row {row} is no object with named fields. Remove it.")
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    arrays = [from_objects([record.get(name) for record in records.values()]) for name in names]
    return Table.of(source, list(map(str, names)), arrays, np.fromiter(records, np.int64))


def from_objects(values: Sequence[Any]) -> Any:
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    if not any(isinstance(value, list | tuple | set) for value in values):
        return pa.array([as_text(value) for value in values], TEXT)
    lists = [v if v is None or isinstance(v, list | tuple | set) else [v] for v in values]
    return pa.array([None if v is None else _texts(v) for v in lists], _LISTS)


def _texts(items: Any) -> list[str | None]:
    """Return a list's items as text, flattening nested lists row by row."""
    if len(items) and all(isinstance(item, list) or getattr(item, "ndim", 0) for item in items):
        return [text for item in items for text in _texts(item)]
    return [as_text(item) for item in items]


def as_text(value: Any) -> str | None:
    if isinstance(value, str) and not value.isascii():
        return value.encode(errors="backslashreplace").decode()  # JSON may hold half of an emoji
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float):
        return None if value != value else repr(value).removesuffix(".0")
    return value.isoformat() if isinstance(value, date | time) else str(value)
