"""A batch's forward and backward pass as one CUDA graph, over buffers that each batch is copied into.

The update stays outside. It is a few fused launches, and so any optimiser, schedule or clipping acts as ever.
"""

import logging
import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gtrain.graph.batch import Batch
from gtrain.graph.tensor_batch import TensorBatch
from gtrain.kernels import capture
from gtrain.memory.transfer import map_tensors, tensors_in
from gtrain.models.stack import Network

_SLACK = 1.15  # of buffers that have been outgrown
_MOST_CAPTURES, _MOST_STRANGERS = 30, 3
_PLAIN = (bool, int, float, str)
# Fields in which padding is -1. Row pointers repeat their last number, and all else is padded with 0.
_NODE_FIELDS = {"nodes", "destinations", "output_nodes", "members", "places", "missed_places", "shown"}

Outputs = tuple[Tensor, tuple[Tensor | None, ...]]  # what the pass returns, and each parameter's gradient


class CapturedPass:
    """Replays `forward_backward` as a CUDA graph. A batch that outgrows the buffers is captured anew."""

    def __init__(
        self,
        model: Network,
        forward_backward: Callable[[Batch | TensorBatch, Any], Tensor],
        fits: Callable[[TensorBatch], bool],
    ) -> None:
        """`fits` tells whether the step has room for a batch."""
        self._model, self._forward_backward, self._fits = model, forward_backward, fits
        self._parameters, self._modules = list(model.parameters()), list(model.modules())
        self._divisor = torch.ones((), device=model.device)
        self._captures_left = _MOST_CAPTURES
        self._graph: _Graph | None = None
        self._strangers = 0  # batches in a row that had another layout than the graph

    def stop(self) -> None:
        """Free the graph and its memory. Later passes are eager."""
        self._captures_left, self._graph = 0, None

    def __call__(self, batch: Batch | TensorBatch, divisor: float) -> Tensor:
        if isinstance(batch, Batch):  # it is split to fit, and so needs the graph's memory
            self._graph = None
            return self._forward_backward(batch, divisor)
        earlier = [parameter.grad for parameter in self._parameters]
        if batch.weights is None:  # so that padding can have the weight 0
            batch = replace(batch, weights=torch.ones_like(batch.rows, dtype=torch.float32))
        self._divisor.fill_(divisor)
        batch, outputs = self._run(batch)
        sums, gradients = capture.kept(outputs)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        self._model.drop_padding(batch.inputs)
        for parameter, gradient in zip(self._parameters, earlier, strict=True):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
        return sums

    def _run(self, batch: TensorBatch) -> tuple[TensorBatch, Outputs]:
        """Return the batch as the model saw it, and the outputs."""
        if has_hooks(self._modules, self._parameters):
            return batch, self._pass(batch)
        tensors, settings, graph = tensors_in(batch), self._model_settings(), self._graph
        layout, lengths = _layout(batch, tensors), []
        if graph is not None and layout != graph.layout:  # as when a batch lacks a rare node type
            self._strangers += 1
            if self._strangers < _MOST_STRANGERS:
                return batch, self._pass(batch)
        elif graph is not None:
            self._strangers, lengths = 0, [len(buffer) for buffer in graph.buffers.tensors]
            has_room = all(len(new) <= length for (_, new), length in zip(tensors, lengths, strict=True))
            if has_room and settings == graph.settings:
                graph.buffers.load(tensors)
                return graph.buffers.batch, graph.replay()
        self._graph = graph = None  # freed before the new one is made
        if not self._captures_left:
            return batch, self._pass(batch)
        buffers = _Buffers(batch, lengths, _SLACK if lengths and not batch.padded else 1)
        if not self._fits(buffers.batch):
            buffers = _Buffers(batch, [], 1)
        buffers.load(tensors)
        outputs, replay = capture.capture(lambda: self._pass(buffers.batch), self._model.device, "The step")
        self._captures_left, self._strangers = self._captures_left - 1, 0
        if self._captures_left:
            self._graph = _Graph(buffers, layout, settings, replay)
        else:
            logging.getLogger("gtrain").info("The step now runs eagerly, since its shapes keep changing.")
        return buffers.batch, outputs

    def _pass(self, batch: TensorBatch) -> Outputs:
        for parameter in self._parameters:
            parameter.grad = None
        return self._forward_backward(batch, self._divisor), tuple(p.grad for p in self._parameters)

    def _model_settings(self) -> list[Any]:
        """Return what a callback may change between steps, and a replay would not follow."""
        of_weights = [(p.data_ptr(), p.requires_grad) for p in self._parameters]
        return [of_weights, [v for m in self._modules for v in vars(m).values() if type(v) in _PLAIN]]


class _Buffers:
    """The tensors that a graph reads, as a batch. Lengths that are equal in every batch are equal here."""

    def __init__(self, batch: TensorBatch, least: list[int], slack: float) -> None:
        """Make room for `slack` times `batch`, and for the `least` lengths."""
        self.tensors: list[Tensor] = []
        earlier = iter(least)

        def buffer(name: str, tensor: Tensor) -> Tensor:
            extra = 1 if name == "indptr" else 0
            length = max(next(earlier, 0), math.ceil((len(tensor) - extra) * slack) + extra)
            self.tensors.append(tensor.new_empty(length, *tensor.shape[1:]))
            return self.tensors[-1]

        self.batch = replace(map_tensors(buffer, batch), host=None, on_host=None)
        self._loaded: list[Callable[[], Tensor | None]] = [lambda: None] * len(self.tensors)

    def load(self, tensors: list[tuple[str, Tensor]]) -> None:
        """Copy a batch's tensors in, and pad them."""
        pairs = []
        for number, ((name, new), buffer) in enumerate(zip(tensors, self.tensors, strict=True)):
            if self._loaded[number]() is new:  # as in full-batch training
                continue
            self._loaded[number], length = weakref.ref(new), len(new)
            if length == len(buffer):
                pairs.append((buffer, new))
                continue
            pairs.append((buffer[:length], new))
            if name == "indptr":
                buffer[length:].copy_(new[-1:])
            else:
                buffer[length:].fill_(-1 if name in _NODE_FIELDS else 0)
        capture.copy_all(pairs)


@dataclass(frozen=True, eq=False)
class _Graph:
    """A captured CUDA graph, and what it is fixed to."""

    buffers: _Buffers
    layout: list[Any]
    settings: list[Any]
    replay: Callable[[], Outputs]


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
