"""A matrix product's innermost step, as vector instructions: numba would not keep a tile in registers."""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic


def _host() -> tuple[str, Any]:
    """numba keys its cache by the CPU. Told to compile for another, it may hold tiles of another shape."""
    if config.CPU_NAME or config.CPU_FEATURES or not binding.get_process_triple().startswith("x86_64"):
        return "", {}
    return binding.get_host_cpu_name(), binding.get_host_cpu_features()


CPU, _FEATURES = _host()
# A tile's sums, a row of the right matrix and a value of the left fill AVX-512's 32 registers, or AVX2's 16.
LANES, ROWS, VECTORS = (16, 6, 4) if _FEATURES.get("avx512f") else (8, 6, 2)
COLUMNS = LANES * VECTORS

_WORD, _VECTOR = ir.IntType(32), ir.VectorType(ir.FloatType(), LANES)


class _Writer:
    """Emits LLVM vector instructions through an llvmlite builder."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def spread(self, value: Any) -> Any:
        one = self.builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, _WORD(0))
        return self.builder.shuffle_vector(one, one, ir.VectorType(_WORD, LANES)(None))

    def vector_at(self, address: Any, number: int) -> Any:
        return self.builder.bitcast(self.builder.gep(address, [_WORD(number * LANES)]), _VECTOR.as_pointer())

    def load(self, address: Any, mask: Any) -> Any:
        if mask is None:
            return self.builder.load(address, align=4)
        return self.call(f"llvm.masked.load.v{LANES}f32.p0", _VECTOR, address, _WORD(4), mask, _VECTOR(None))

    def store(self, value: Any, address: Any, mask: Any) -> None:
        if mask is None:
            self.builder.store(value, address, align=4)
        else:
            self.call(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, address, _WORD(4), mask)

    def mask(self, columns: Any, number: int) -> Any:
        lanes = ir.VectorType(_WORD, LANES)([_WORD(number * LANES + lane) for lane in range(LANES)])
        return self.builder.icmp_signed("<", lanes, self.spread(self.builder.trunc(columns, _WORD)))

    def tile(
        self, masks: list[Any], left: Any, step: Any, right: Any, depth: Any, base: Any, out: Any
    ) -> None:
        builder, vectors = self.builder, range(len(masks))
        sums = {
            (r, v): cgutils.alloca_once_value(builder, self.load(self.vector_at(base[r], v), masks[v]))
            for r in range(ROWS)
            for v in vectors
        }
        with cgutils.for_range(builder, depth) as loop:
            row = builder.gep(right, [builder.mul(loop.index, depth.type(COLUMNS))])
            factors = [self.load(self.vector_at(row, v), None) for v in vectors]
            for r in range(ROWS):
                value = self.spread(builder.load(builder.gep(left[r], [builder.mul(loop.index, step)])))
                for v in vectors:
                    terms = value, factors[v], builder.load(sums[r, v])
                    builder.store(self.call(f"llvm.fmuladd.v{LANES}f32", _VECTOR, *terms), sums[r, v])
        for (r, v), total in sums.items():
            self.store(builder.load(total), self.vector_at(out[r], v), masks[v])


def _tile(
    _: Any,
    left: Any,
    left_at: Any,
    step: Any,
    right: Any,
    depth: Any,
    base: Any,
    base_at: Any,
    out: Any,
    out_at: Any,
    columns: Any,
) -> Any:
    """For each of ROWS rows `r` and up to COLUMNS `columns` `c`, by flat positions in contiguous arrays:

    out[out_at[r] + c] = base[base_at[r] + c] + sum(left[left_at[r] + k * step] * right[k, c] for k < depth)
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def data(place: int) -> Any:
            return context.make_array(signature.args[place])(context, builder, values[place]).data

        def rows(place: int) -> list[Any]:
            return [builder.gep(data(place), [at]) for at in cgutils.unpack_tuple(builder, values[place + 1])]

        writer, count = _Writer(builder), values[9]
        parts = rows(0), values[2], data(3), values[4], rows(5), rows(7)
        needed = builder.sdiv(builder.add(count, count.type(LANES - 1)), count.type(LANES))
        with builder.if_else(builder.icmp_signed("==", count, count.type(COLUMNS))) as (whole, partial):
            with whole:  # AVX2's masked stores are slow
                writer.tile([None] * VECTORS, *parts)
            with partial:
                for vectors in range(1, VECTORS + 1):
                    with builder.if_then(builder.icmp_signed("==", needed, needed.type(vectors))):
                        writer.tile([writer.mask(count, v) for v in range(vectors)], *parts)
        return context.get_dummy_value()

    number, at = types.int64, types.UniTuple(types.int64, ROWS)
    return types.void(left, at, number, right, number, base, at, out, at, number), generate


def _copy(_: Any, source: Any, at: Any, into: Any, to: Any, count: Any) -> Any:
    """Copy `count` values between flat positions. The two usual counts take vector moves, not a call."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        origin, goal = (
            builder.gep(
                context.make_array(signature.args[i])(context, builder, values[i]).data, [values[i + 1]]
            )
            for i in (0, 2)
        )
        count = values[4]
        with builder.if_else(builder.icmp_signed("==", count, count.type(COLUMNS))) as (wide, other):
            with wide:
                cgutils.raw_memcpy(builder, goal, origin, count.type(COLUMNS), 4)
            with other, builder.if_else(builder.icmp_signed("==", count, count.type(ROWS))) as (high, rest):
                with high:
                    cgutils.raw_memcpy(builder, goal, origin, count.type(ROWS), 4)
                with rest:
                    cgutils.raw_memcpy(builder, goal, origin, count, 4)
        return context.get_dummy_value()

    return types.void(source, types.int64, into, types.int64, types.int64), generate


tile, copy = intrinsic(_tile), intrinsic(_copy)
