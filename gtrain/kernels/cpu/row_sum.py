"""A weighted sum of rows, held in vector registers. numba's own loop stores the sum after every row."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gtrain.kernels.cpu.floats import ask_for

LANES = 8
MOST_VECTORS = 13  # of 16 registers
_SECOND_LEVEL = 2  # the cache to fetch into: more requests can be on their way to it than to the first
_LINE = 64  # bytes
# Sources lie anywhere, so they are asked for early. Far ahead, since only some of them miss the cache.
_VECTORS_AHEAD, _MOST_ENTRIES_AHEAD = 1280, 128

_WORD, _LONG = ir.IntType(32), ir.IntType(64)
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_WORD, LANES)


def _row_sum(_: Any, x: Any, sources: Any, values: Any, entries: Any, columns: Any, total: Any) -> Any:
    """Set `total[c]` to the sum of `values[e] * x[sources[e], c]`, over two (start, stop) ranges of e and c.

    The columns are from `LANES` to `LANES * MOST_VECTORS` many. The last vector may overlap its neighbour.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        arrays = [context.make_array(signature.args[k])(context, builder, arguments[k]) for k in (0, 1, 2, 5)]
        rows, span = (cgutils.unpack_tuple(builder, arguments[k]) for k in (3, 4))
        vectors = builder.udiv(builder.add(builder.sub(span[1], span[0]), _LONG(LANES - 1)), _LONG(LANES))
        switch = builder.switch(vectors, end := builder.append_basic_block())
        for count in range(1, MOST_VECTORS + 1):
            switch.add_case(_LONG(count), block := builder.append_basic_block())
            builder.position_at_end(block)
            _sum_vectors(builder, x.dtype, arrays, rows, span, count)
            builder.branch(end)
        builder.position_at_end(end)
        return context.get_dummy_value()

    pair = types.UniTuple(types.int64, 2)
    return types.void(x, sources, values, pair, pair, total), generate


def _sum_vectors(builder: Any, dtype: Any, arrays: Any, entries: Any, columns: Any, count: int) -> None:
    x, sources, values, total = arrays
    stride, last = cgutils.unpack_tuple(builder, x.shape)[1], builder.sub(sources.nitems, _LONG(1))
    offsets = [_LONG(LANES * k) for k in range(count - 1)]
    offsets.append(builder.sub(builder.sub(columns[1], columns[0]), _LONG(LANES)))
    sums = [cgutils.alloca_once_value(builder, _FLOATS([0.0] * LANES)) for _ in offsets]
    first = builder.gep(x.data, [columns[0]])

    def row_of(entry: Any) -> Any:
        source = builder.sext(builder.load(builder.gep(sources.data, [entry])), _LONG)
        return builder.gep(first, [builder.mul(source, stride)])

    with cgutils.for_range_slice(builder, *entries, _LONG(1)) as (entry, _):
        ahead = builder.add(entry, _LONG(min(_VECTORS_AHEAD // count, _MOST_ENTRIES_AHEAD)))
        soon = row_of(builder.select(builder.icmp_signed("<", ahead, last), ahead, last))
        for offset in offsets[:: _LINE * 8 // (dtype.bitwidth * LANES)]:
            ask_for(builder, builder.gep(soon, [offset]), _SECOND_LEVEL)
        ask_for(builder, builder.gep(soon, [builder.add(offsets[-1], _LONG(LANES - 1))]), _SECOND_LEVEL)
        row, value = row_of(entry), builder.load(builder.gep(values.data, [entry]))
        weight = builder.insert_element(_FLOATS(None), value, _WORD(0))
        weight = builder.shuffle_vector(weight, weight, _WORDS(None))
        for offset, place in zip(offsets, sums, strict=True):
            term = builder.fmul(
                weight, _widened(builder, dtype, builder.gep(row, [offset])), flags=["contract"]
            )
            builder.store(builder.fadd(builder.load(place), term, flags=["contract"]), place)
    for offset, place in zip(offsets, sums, strict=True):
        address = builder.gep(total.data, [builder.add(columns[0], offset)])
        builder.store(builder.load(place), builder.bitcast(address, _FLOATS.as_pointer()), align=4)


def _widened(builder: Any, dtype: Any, address: Any) -> Any:
    """`floats.load`, for a vector."""
    if dtype == types.float32:
        return builder.load(builder.bitcast(address, _FLOATS.as_pointer()), align=4)
    halves = builder.load(
        builder.bitcast(address, ir.VectorType(ir.IntType(16), LANES).as_pointer()), align=2
    )
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(halves, _WORDS), _WORDS([16] * LANES)), _FLOATS)
    moved = builder.shl(builder.sext(halves, _WORDS), _WORDS([13] * LANES))
    bits = builder.and_(moved, _WORDS([0x8FFFE000] * LANES))  # the sign, the exponent and the fraction
    return builder.fmul(builder.bitcast(bits, _FLOATS), _FLOATS([2.0**112] * LANES))


row_sum = intrinsic(_row_sum)
