"""Compiles each Triton kernel for a Hopper GPU, with the arguments that gtrain gives it, on any machine.

It prints the kernels' names. It needs a process of its own, in which Triton does not interpret.
"""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from gtrain.kernels.cuda import activation, aggregate, attention, draw
from gtrain.kernels.tensor_matrix import TensorMatrix


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_only(kernel, *args, grid, warmup, **kwargs):
    assert run(kernel, *args, grid=grid, warmup=True, **kwargs).asm["cubin"]
    print(kernel.fn.__name__)


triton.runtime.driver.set_active(Driver())
run, JITFunction.run = JITFunction.run, compile_only

numbers, narrow = torch.zeros(4, dtype=torch.int64), torch.zeros(4, dtype=torch.int32)
for dtype, rich in ((torch.bfloat16, True), (torch.float32, False)):
    index, of_entries = (narrow, torch.ones(4, 4)) if rich else (None, None)
    matrix = TensorMatrix(numbers, narrow, torch.ones(4) if rich else None, 4)
    x, scale = torch.ones(4, 200, dtype=dtype, requires_grad=True), torch.ones(200, requires_grad=True)
    aggregate.aggregate(matrix, x, index, -1 if rich else 1, dtype).sum().backward()
    attention.attend(matrix, x, index, 4, of_entries, of_entries, 0.2).sum().backward()
    activation.activate(x, scale, scale, rich, 0.5 * rich, 1e-5).sum().backward()
    draw.uniform(numbers, numbers, numbers, numbers, numbers, 15 if rich else 1)
    draw.lowest(numbers, numbers, numbers, numbers, numbers, narrow, index)
