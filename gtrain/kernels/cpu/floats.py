"""Half-precision tensors inside kernels. numba has no such types, so they travel as integers:
bf16 as uint16 and fp16 as int16. Arithmetic is always fp32."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload
from torch import Tensor

from gtrain.arrays import Array

_CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16, torch.float32: torch.float32}


def raw(tensor: Tensor) -> Array:
    """Return a contiguous CPU tensor's memory as the array that kernels take."""
    return tensor.detach().contiguous().view(_CARRIERS[tensor.dtype]).numpy()


def load(value: Any) -> Any:
    """Return an element of a `raw` array as fp32."""
    raise TypeError("only for use inside kernels")


def narrow(value: Any, array: Array) -> Any:
    """Return fp32 `value` as an element of the `raw` fp32 or bf16 `array`."""
    raise TypeError("only for use inside kernels")


def _load(value: Any) -> Any:
    def from_bf16(value: Any) -> Any:
        return np.uint32(np.uint32(value) << np.uint32(16)).view(np.float32)

    def from_fp16(value: Any) -> Any:  # right for every finite value, and features are finite
        bits = np.uint32(np.uint16(value))
        moved = (bits & np.uint32(0x7FFF)) << np.uint32(13) | (bits & np.uint32(0x8000)) << np.uint32(16)
        return np.uint32(moved).view(np.float32) * np.float32(2.0**112)

    def as_it_is(value: Any) -> Any:
        return value

    return {types.uint16: from_bf16, types.int16: from_fp16}.get(value, as_it_is)


def _narrow(value: Any, array: Any) -> Any:
    def to_bf16(value: Any, array: Any) -> Any:  # to nearest, ties to even
        bits = np.float32(value).view(np.uint32)
        odd = np.uint32(bits >> np.uint32(16)) & np.uint32(1)
        return np.uint16(np.uint32(bits + np.uint32(0x7FFF) + odd) >> np.uint32(16))

    def to_fp32(value: Any, array: Any) -> Any:
        return np.float32(value)

    return {types.uint16: to_bf16, types.float32: to_fp32}.get(array.dtype)


def ask_for(builder: Any, address: Any, locality: int = 3) -> None:
    """Write a prefetch. LLVM's `locality` is 3 for the first cache, and 2 for the second."""
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), word(0), word(locality), word(1)])


def _prefetch(_: Any, array: Any, position: Any) -> Any:
    """Ask for the cache line of a contiguous array's element, by its flat position."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        ask_for(builder, builder.gep(data, [arguments[1]]))
        return context.get_dummy_value()

    return types.void(array, types.int64), generate


overload(load)(_load)
overload(narrow)(_narrow)
prefetch = intrinsic(_prefetch)
