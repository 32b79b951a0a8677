"""Arrow arrays of any size, processed a chunk of rows at a time and assembled in a spill arena."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gtrain.arrays import Array
from gtrain.memory import limit
from gtrain.memory.spill import SpillArena

CHUNK_BYTES = 1 << 21  # bytes; splitting a chunk into words, say, takes some twenty times as much
_UNCHECKED = 8 << 20  # bytes that a reader may take without asking


def check_reader_room(size: int, what: str) -> None:
    """Call `limit.need` for a reader, after freeing Arrow's idle memory."""
    if size > _UNCHECKED and size > limit.room():
        release()
        limit.need(size, what, spare=max(0, size - limit.used()))  # arenas may take half of a bound


def release() -> None:
    """Return the idle memory of Arrow's allocator and of the C library's to the system."""
    pa.default_memory_pool().release_unused()
    limit.trim()


def offsets_of(values: Any) -> Array:
    """Return where each cell of large text or lists starts, and where the last one ends."""
    if not len(values):
        return np.zeros(1, np.int64)
    return np.frombuffer(values.buffers()[1], np.int64, len(values) + 1, 8 * values.offset)


def bytes_of(texts: Any) -> Array:
    """Return the bytes that `offsets_of` points into."""
    return np.frombuffer(texts.buffers()[2] or b"", np.uint8)


def weight(values: Any) -> int:
    """Estimate the bytes needed to work on an array: its content, and 16 for each cell."""
    if pa.types.is_large_string(values.type):
        return 16 * len(values) + len(_content(values))
    return 16 * len(values) + (weight(_content(values)) if pa.types.is_large_list(values.type) else 0)


def is_one_chunk(values: Any) -> bool:
    return len(values) <= 1 or weight(values) <= CHUNK_BYTES


def chunks(values: Any, start: int = 0) -> Iterator[slice]:
    """Yield the slices of at least one chunk. They depend on the cells alone, never on the free memory."""
    if is_one_chunk(values):
        yield slice(start, start + len(values))
    else:
        half = len(values) // 2
        yield from chunks(values[:half], start)
        yield from chunks(values[half:], start + half)


def even_chunks(count: int, size: float) -> Iterator[slice]:
    """Split `count` rows of `size` bytes each into at least one chunk."""
    step = max(1, int(CHUNK_BYTES // max(1, size)))
    return (slice(start, min(count, start + step)) for start in range(0, max(1, count), step))


def changed(values: Any, change: Callable[[Any], Any]) -> Any:
    """Return `change(values)`, for a function that treats each cell on its own."""
    return joined([change(values[chunk])] for chunk in chunks(values))[0]


def taken(arrays: Sequence[Any], cells: Array) -> list[Any]:
    """Return these cells of each array, and a null for each -1."""
    size = sum(weight(values) / max(1, len(values)) for values in arrays) / 4
    parts = (pa.array(cells[chunk], mask=cells[chunk] < 0) for chunk in even_chunks(len(cells), size))
    return joined([values.take(part) for values in arrays] for part in parts)


def joined(parts: Iterable[Sequence[Any]]) -> list[Any]:
    """Concatenate one or more chunks of the same columns."""
    builder = ColumnBuilder()
    for part in parts:
        builder.add(part)
    return builder.columns()


class SpilledBatches:
    """A queue of Arrow record batches, serialised into a spill arena. It can be read once."""

    def __init__(self, arena: SpillArena | None = None) -> None:
        self._arena = arena or SpillArena()
        self._buffers = deque[Array]()

    def add(self, arrays: Sequence[Any]) -> None:
        batch = pa.RecordBatch.from_arrays(list(arrays), [""] * len(arrays))
        _write(batch, counter := pa.MockOutputStream())
        self._buffers.append(place := self._arena.zeros(counter.size(), np.uint8))
        _write(batch, pa.FixedSizeBufferWriter(pa.py_buffer(place)))

    def __iter__(self) -> Iterator[list[Any]]:
        while self._buffers:
            yield pa.ipc.open_stream(pa.py_buffer(self._buffers.popleft())).read_next_batch().columns


def _write(batch: Any, sink: Any) -> None:
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)


class ColumnBuilder:
    """Concatenates chunks of columns into contiguous Arrow arrays, whose buffers may be on disk.

    Arrow cannot do this. A mapped IPC file gives a `ChunkedArray`, and `take` or `combine_chunks` on that
    copies the whole column into RAM. The readers take rows by position, and kernels need a single buffer.
    """

    def __init__(self) -> None:
        self._queue, self._wholes = SpilledBatches(), list[_ArrayBuilder]()
        self._first: Sequence[Any] | None = None  # a single chunk is returned as it is

    def add(self, arrays: Sequence[Any]) -> None:
        if not self._wholes:
            self._first, self._wholes = arrays, [_ArrayBuilder(piece.type) for piece in arrays]
            return
        for part in filter(None, [self._first, arrays]):
            for whole, piece in zip(self._wholes, part, strict=True):
                whole.measure(piece)
            self._queue.add(part)
        self._first = None

    def columns(self) -> list[Any]:
        if self._first is not None:
            return list(self._first)
        arena = SpillArena()
        for whole in self._wholes:
            whole.reserve(arena)
        for arrays in self._queue:
            for whole, piece in zip(self._wholes, arrays, strict=True):
                whole.fill(piece)
        return [whole.array(arena) for whole in self._wholes]


class _ArrayBuilder:
    """Builds one column in two passes: `measure` sizes its buffers, and `fill` copies the chunks in."""

    def __init__(self, kind: Any) -> None:
        self.kind, self.items = kind, _ArrayBuilder(kind.value_type) if pa.types.is_large_list(kind) else None
        self.ragged = self.items is not None or pa.types.is_large_string(kind)
        self.flat = self.ragged or _width(kind) > 0
        self.cells = self.nulls = self.size = self.cell = self.place = 0
        self.others: list[Any] = []  # pieces of a type that is not flat: structs, maps

    def measure(self, piece: Any) -> None:
        self.cells += len(piece)
        self.nulls += piece.null_count
        if self.items:
            self.items.measure(_content(piece))
        else:
            self.size += len(_content(piece)) if self.flat else piece.nbytes

    def reserve(self, arena: SpillArena) -> None:
        self.valid = arena.zeros(self.cells if self.nulls else 0, bool)
        self.offsets = arena.zeros(self.cells + 1 if self.ragged else 0, np.int64)
        self.data = arena.zeros(self.size if self.flat else 0, np.uint8)
        if self.items:
            self.items.reserve(arena)

    def fill(self, piece: Any) -> None:
        if not self.flat:
            self.others.append(piece)
            return
        cells, content = slice(self.cell, self.cell + len(piece)), _content(piece)
        if self.nulls:
            self.valid[cells] = piece.is_valid().to_numpy(zero_copy_only=False) if piece.null_count else True
        if self.ragged:
            offsets = offsets_of(piece)
            self.offsets[1:][cells] = offsets[1:] + (self.place - offsets[0])
        if self.items:
            self.items.fill(content)
        else:
            self.data[self.place : self.place + len(content)] = content
        self.cell, self.place = cells.stop, self.place + len(content)

    def array(self, arena: SpillArena) -> Any:
        if not self.flat:
            check_reader_room(self.size, f"A column of the type {self.kind}")
            return pa.concat_arrays(self.others)

        def bits(flags: Array) -> Array:
            return arena.put(np.packbits(flags, bitorder="little"))

        data = [] if self.items else [bits(self.data) if pa.types.is_boolean(self.kind) else self.data]
        buffers = [pa.py_buffer(array) for array in ([self.offsets, *data] if self.ragged else data)]
        valid = pa.py_buffer(bits(self.valid)) if self.nulls else None
        children = [self.items.array(arena)] if self.items else None
        return pa.Array.from_buffers(self.kind, self.cells, [valid, *buffers], self.nulls, children=children)


def _width(kind: Any) -> int:
    """Return the bits of each cell, or 0 where that is not fixed."""
    tests = pa.types.is_primitive, pa.types.is_decimal, pa.types.is_fixed_size_binary
    return kind.bit_width if any(test(kind) for test in tests) and not pa.types.is_null(kind) else 0


def _content(values: Any) -> Any:
    """Return the items of a list array, or the bytes of any other. A boolean takes a whole byte."""
    if pa.types.is_large_string(kind := values.type):
        offsets = offsets_of(values)
        return bytes_of(values)[offsets[0] : offsets[-1]]
    if pa.types.is_large_list(kind):
        offsets = offsets_of(values)
        return values.values[int(offsets[0]) : int(offsets[-1])]
    if pa.types.is_boolean(kind):
        return _content(values.cast(pa.uint8()))
    width = kind.bit_width // 8
    return np.frombuffer(values.buffers()[1] or b"", np.uint8)[values.offset * width :][: len(values) * width]
