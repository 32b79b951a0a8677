"""A batch's forward and backward pass as one CUDA graph, over buffers that each batch is copied into.

The update stays outside. It is a few fused launches, and so any optimiser, schedule or clipping acts as ever.
"""

import logging
import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gtrain.graph.tensor_batch import TensorBatch
from gtrain.kernels import capture
from gtrain.memory.transfer import map_tensors, tensors_in
from gtrain.models.stack import Network

_SLACK = 1.15  # of buffers that have been outgrown
_MOST_CAPTURES = 30
# Fields in which padding is -1. Row pointers repeat their last number, and all else is padded with 0.
_NODE_FIELDS = {"nodes", "destinations", "output_nodes", "members", "places", "missed_places", "shown"}

Outputs = tuple[Tensor, list[Tensor | None]]  # what the pass returns, and each parameter's gradient


class CapturedPass:
    """Stands in for `forward_backward`. A batch that outgrows the buffers gets new ones, and a new graph."""

    def __init__(self, model: Network, forward_backward: Callable[[TensorBatch, Any], Tensor]) -> None:
        self._model, self._forward_backward = model, forward_backward
        self._parameters, self._modules = list(model.parameters()), list(model.modules())
        self._divisor = torch.ones((), device=model.device)
        self._captures_left = _MOST_CAPTURES
        self._replay: Callable[[], Outputs] | None = None
        self._batch: TensorBatch | None = None  # of the buffers
        self._buffers: list[Tensor] = []
        self._loaded: list[Callable[[], Tensor | None]] = []  # what each buffer is a copy of
        self._layout: list[Any] = []
        self._settings: list[Any] = []

    def stop(self) -> None:
        """Free the graph and its memory. Later passes are eager."""
        self._captures_left, self._replay, self._batch, self._buffers = 0, None, None, []

    def __call__(self, batch: TensorBatch, divisor: float) -> Tensor:
        earlier = [parameter.grad for parameter in self._parameters]
        if batch.weights is None:  # so that padding can have the weight 0
            batch = replace(batch, weights=torch.ones_like(batch.rows, dtype=torch.float32))
        self._divisor.fill_(divisor)
        batch, (sums, gradients) = self._run(batch)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.clone()  # a replay overwrites it
        self._model.encoder.drop_padding(batch.inputs)
        for parameter, gradient in zip(self._parameters, earlier, strict=True):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
        return sums.clone()

    def _run(self, batch: TensorBatch) -> tuple[TensorBatch, Outputs]:
        """Return the batch as the model saw it, and the outputs."""
        tensors, settings = tensors_in(batch), self._model_settings()
        layout = _layout(batch, tensors)
        other_layout = self._batch is not None and layout != self._layout  # as without a rare node type
        if other_layout or has_hooks(self._modules, self._parameters):
            return batch, self._pass(batch)
        if self._replay is not None and self._batch is not None and settings == self._settings:
            if all(len(new) <= len(buffer) for (_, new), buffer in zip(tensors, self._buffers, strict=True)):
                self._load(tensors)
                return self._batch, self._replay()
            if self._captures_left == 1:
                logging.getLogger("gtrain").info("The step now runs eagerly, since its shapes keep changing.")
        if self._captures_left <= 1:
            self.stop()
            return batch, self._pass(batch)
        self._captures_left, self._layout, self._settings = self._captures_left - 1, layout, settings
        self._batch = padded = self._allocate(batch)
        self._load(tensors)
        outputs, self._replay = capture.capture(lambda: self._pass(padded), self._model.device, "The step")
        return padded, outputs

    def _pass(self, batch: TensorBatch) -> Outputs:
        for parameter in self._parameters:
            parameter.grad = None
        return self._forward_backward(batch, self._divisor), [p.grad for p in self._parameters]

    def _allocate(self, batch: TensorBatch) -> TensorBatch:
        """Return empty buffers for this batch and the earlier ones. Lengths that are equal stay equal."""
        slack = _SLACK if self._buffers and not batch.padded else 1
        earlier = iter([len(buffer) for buffer in self._buffers])
        self._replay, self._batch, self._buffers = None, None, []  # freed before the new ones are made

        def buffer(name: str, tensor: Tensor) -> Tensor:
            extra = name == "indptr"
            length = max(next(earlier, 0), math.ceil((len(tensor) - extra) * slack) + extra)
            self._buffers.append(tensor.new_empty(length, *tensor.shape[1:]))
            return self._buffers[-1]

        padded = replace(map_tensors(buffer, batch), host=None, on_host=None)
        self._loaded = [lambda: None] * len(self._buffers)
        return padded

    def _load(self, tensors: list[tuple[str, Tensor]]) -> None:
        for number, ((name, new), buffer) in enumerate(zip(tensors, self._buffers, strict=True)):
            if self._loaded[number]() is new:  # as in full-batch training
                continue
            self._loaded[number] = weakref.ref(new)
            if len(new) == len(buffer):
                buffer.copy_(new)
                continue
            buffer[: len(new)].copy_(new)
            if name == "indptr":
                buffer[len(new) :].copy_(new[-1:])
            else:
                buffer[len(new) :].fill_(-1 if name in _NODE_FIELDS else 0)

    def _model_settings(self) -> list[Any]:
        """Return what a callback may change between steps, and a replay would not follow."""
        of_weights = [(p.data_ptr(), p.requires_grad) for p in self._parameters]
        of_modules = [
            [v for v in vars(m).values() if isinstance(v, int | float | str)] for m in self._modules
        ]
        return [of_weights, of_modules]


def has_hooks(modules: Iterable[torch.nn.Module], parameters: Iterable[Tensor]) -> bool:
    """A replay calls no hook."""
    hooked = (m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in modules)
    return any(hooked) or any(p._backward_hooks or p._post_accumulate_grad_hooks for p in parameters)


def _layout(batch: TensorBatch, tensors: list[tuple[str, Tensor]]) -> list[Any]:
    """Return all about a batch that a graph is fixed to, but for its lengths."""
    indexed = (part.features for part in batch.inputs.types if part.features is not None)
    return [
        [(name, tensor.dtype, tensor.shape[1:]) for name, tensor in tensors],
        [part.node_type for part in batch.inputs.types],
        [id(rows.table) for rows in indexed if rows.index is not None],
    ]
