"""Users' ids as one buffer of UTF-8 bytes, so that each costs only its own length."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtrain.arrays import Array
from gtrain.kernels.jit import kernel
from gtrain.memory import spill
from gtrain.memory.arrow import bytes_of, changed, chunks, is_one_chunk, offsets_of, taken

_AT_ONCE = 1 << 16
_IN_FLIGHT = 256


class Ids(Sequence[str]):
    """A sequence of node ids, held as one Arrow string array."""

    def __init__(self, texts: Any) -> None:
        """Take Arrow text without nulls."""
        texts = texts.cast(pa.large_string())
        self.arrow = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts

    @classmethod
    def of(cls, ids: Sequence[str] | None, count: int = 0) -> "Ids":
        """Return any ids in this form. Where there are none, a node's id is its position."""
        if isinstance(ids, Ids):
            return ids
        if ids is None:
            return Ids(changed(pa.array(np.arange(count)), lambda chunk: chunk.cast(pa.large_string())))
        return Ids(pa.array(list(ids), pa.large_string()))

    @classmethod
    def from_arrays(cls, offsets: Array, data: Array) -> "Ids":
        buffers = pa.py_buffer(offsets), pa.py_buffer(data)
        return cls(pa.LargeStringArray.from_buffers(len(offsets) - 1, *buffers))

    def to_arrays(self) -> tuple[Array, Array]:
        """Return where each id starts (and the last one ends), and the bytes."""
        offsets = offsets_of(self.arrow)
        return offsets - offsets[0] if offsets[0] else offsets, bytes_of(self.arrow)[offsets[0] : offsets[-1]]

    def __len__(self) -> int:
        return len(self.arrow)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> "Ids": ...
    def __getitem__(self, index: int | slice) -> "str | Ids":
        return Ids(self.arrow[index]) if isinstance(index, slice) else self.arrow[int(index)].as_py()

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _AT_ONCE):
            yield from self.arrow[start : start + _AT_ONCE].to_pylist()

    def __repr__(self) -> str:
        return f"Ids({len(self):,}: {', '.join(map(repr, self[:3]))}{', ...' if len(self) > 3 else ''})"

    def take(self, rows: Array) -> "Ids":
        return Ids(taken([self.arrow], np.asarray(rows))[0])

    def indexed(self) -> "IndexedIds":
        return IndexedIds(self.arrow)

    def find(self, ids: Any) -> Array:
        """Return the position of each id as int32, or -1. Every call hashes all ids, so ask in bulk."""
        return self.indexed().find(ids)

    def match(self, ids: Any) -> Array:
        """As `find`, but 7 finds 7.0, and 7.0 finds 7: pandas writes whole numbers so after a gap."""
        known, asked = self.indexed(), _as_texts(ids)
        places = known.find(asked)
        for chunk in chunks(asked) if len(self) else ():
            texts = asked[chunk].take(strays := np.flatnonzero(places[chunk] < 0))
            if self[0].endswith(".0"):
                places[chunk][strays] = known.find(
                    pc.replace_substring_regex(texts, r"^(\d{1,15})$", r"\1.0")
                )
            elif pc.any(pc.ends_with(texts, ".0")).as_py():
                places[chunk][strays] = known.find(
                    pc.replace_substring_regex(texts, r"^(\d{1,15})\.0$", r"\1")
                )
        return places

    def bare(self) -> "Ids":
        """Return the ids without what a spreadsheet may change: letter case, and zeros at either end."""

        def bare(texts: Any) -> Any:
            return pc.replace_substring_regex(
                pc.utf8_lower(pc.utf8_normalize(texts, "NFKC")), r"^0+|\.0+$", ""
            )

        return Ids(changed(self.arrow, bare))


class IndexedIds(Ids):
    """Ids that keep their hash table, and can grow. It takes 8 to 16 bytes an id."""

    def __init__(self, texts: Any = ()) -> None:
        super().__init__(_as_texts(texts))
        self._offsets, self._text = _read_only(offsets_of(self.arrow)), _read_only(bytes_of(self.arrow))
        self._slots, self._hashed = np.empty(0, np.uint32), 0

    def indexed(self) -> "IndexedIds":
        return self

    def find(self, ids: Any) -> Array:
        asked = _as_texts(ids)
        places = np.empty(len(asked), np.int32)
        if not len(asked):
            return places
        if is_one_chunk(self.arrow):  # not worth loading a kernel for
            for chunk in chunks(asked):
                places[chunk] = pc.index_in(asked[chunk], value_set=self.arrow).fill_null(-1)
            return places
        self._hash_the_rest()
        self._probe(asked, places, adding=False)
        if asked.null_count:
            places[asked.is_null().to_numpy(zero_copy_only=False)] = -1
        return places

    def add(self, texts: Any) -> Array:
        """Return the position of each id of one chunk. New ids are appended in order of appearance."""
        places = self.find(texts)
        if len(strays := np.flatnonzero(places < 0)):
            new = texts.take(strays).dictionary_encode()
            places[strays] = len(self) + new.indices.to_numpy()
            self._append(*Ids(new.dictionary).to_arrays())
        return places

    def _append(self, offsets: Array, text: Array) -> None:
        count, end = len(self), int(self._offsets[len(self)])
        self._offsets = spill.grown(self._offsets, count + len(offsets))
        self._text = spill.grown(self._text, end + len(text))
        self._offsets[count : count + len(offsets)] = end + offsets
        self._text[end : end + len(text)] = text
        self.arrow = Ids.from_arrays(self._offsets[: count + len(offsets)], self._text).arrow

    def _hash_the_rest(self) -> None:
        if len(self._slots) < 2 * len(self):
            self._slots = spill.SpillArena().zeros(1 << (2 * len(self) - 1).bit_length(), np.uint32)
            self._hashed = 0
        for start in range(self._hashed, len(self), _AT_ONCE):
            self._hashed = min(len(self), start + _AT_ONCE)
            self._probe(
                self.arrow[start : self._hashed], np.arange(start, self._hashed, dtype=np.int32), True
            )

    def _probe(self, asked: Any, places: Array, adding: bool) -> None:
        own = _read_only(self._offsets), _read_only(self._text)
        _probe(self._slots, *own, _read_only(offsets_of(asked)), _read_only(bytes_of(asked)), places, adding)


def _as_texts(ids: Any) -> Any:
    return (Ids(ids) if isinstance(ids, pa.Array | pa.ChunkedArray) else Ids.of(ids)).arrow


def _read_only(array: Array) -> Array:
    """Arrow's buffers may or may not be writable, and a kernel would be compiled for each case."""
    view = array.view()
    view.flags.writeable = False
    return view


@kernel
def _probe(
    slots: Array, offsets: Array, text: Array, starts: Array, asked: Array, places: Array, adding: bool
) -> int:
    """Open addressing. When `adding`, `places` is read, and else written.

    A slot holds a position plus 1 and, in the bits that this leaves, a part of the id's hash.
    """
    mask, touched = len(slots) - 1, 0
    homes = np.empty(_IN_FLIGHT, np.int64)
    tags, ends = np.empty_like(homes), np.empty_like(homes)
    for first in range(0, len(places), _IN_FLIGHT):
        count = min(_IN_FLIGHT, len(places) - first)
        for i in range(count):
            digest = np.uint64(0xCBF29CE484222325)  # FNV-1a, and a last mix
            for byte in asked[starts[first + i] : starts[first + i + 1]]:
                digest = (digest ^ np.uint64(byte)) * np.uint64(0x100000001B3)
            digest = ((digest ^ (digest >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)
            homes[i], tags[i] = np.int64(digest) & mask, np.int64(digest) & ~mask
        # Short loops, in which cache misses overlap. The sum is returned, or the compiler would drop them.
        for i in range(count):
            touched += slots[homes[i]]
        for i in range(count):
            while slots[homes[i]] and slots[homes[i]] & ~mask != tags[i]:
                homes[i] = (homes[i] + 1) & mask
        for i in range(count):
            ends[i] = offsets[slots[homes[i]] & mask]
        for i in range(count if len(text) else 0):
            touched += text[max(ends[i] - 1, 0)] + text[max(ends[i] - 32, 0)]
        for i in range(count):
            slot, wanted = homes[i], asked[starts[first + i] : starts[first + i + 1]]
            while slots[slot]:
                known = text[offsets[(slots[slot] & mask) - 1] : offsets[slots[slot] & mask]]
                if len(known) == len(wanted):
                    differences = 0
                    for at in range(len(known)):
                        differences |= known[at] ^ wanted[at]
                    if not differences:
                        break
                slot = (slot + 1) & mask
            if not adding:
                places[first + i] = (slots[slot] & mask) - 1
            elif not slots[slot]:
                slots[slot] = tags[i] | (places[first + i] + 1)
    return touched
