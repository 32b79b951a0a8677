"""Prepares all that a model will read of a batch, and sends it to the device, on the prefetch thread."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gtrain.graph.batch import Ahead, Batch, targets
from gtrain.graph.block import Block
from gtrain.kernels import transfer
from gtrain.kernels.attention import Links
from gtrain.kernels.sparse import SparseMatrix
from gtrain.models.label_inputs import hide_outputs
from gtrain.models.layer import Layer
from gtrain.models.network import Network


class Sender:
    """Serves one feed. It reads the model's shape, and neither its weights nor its mode, which may change.

    Each batch is first changed by `transform`. One that `fits` refuses stays on the host, to be split.
    """

    def __init__(
        self,
        model: Network,
        training: bool,
        transform: Callable[[Batch, torch.Generator], Batch] = lambda batch, _: batch,
        fits: Callable[[Batch], bool] = lambda _: True,
    ) -> None:
        self._model, self._device, self._training = model, model.device, training
        self._transform, self._fits = transform, fits
        self._layers = [stage.layer for stage in model.each_stage() if stage.layer.reads_edges]
        self._last: dict[Layer, tuple[Block, Block, list[Tensor]]] = {}

    @property
    def ahead(self) -> Ahead | None:
        """What `Loader.feed` takes. A CPU has nothing to send."""
        return Ahead(self._device, self._prepare) if transfer.is_remote(self._device) else None

    def _prepare(self, batch: Batch, generator: torch.Generator) -> Batch:
        batch = self._transform(batch, generator)
        if self._model.config.label_inputs and batch.inputs.hidden is None:
            batch = hide_outputs(batch)
        try:
            return self._sent(batch, generator) if self._fits(batch) else batch
        except torch.OutOfMemoryError:  # the step sends it then, and can replay it in parts
            return batch

    def _sent(self, batch: Batch, generator: torch.Generator) -> Batch:
        inputs = self._model.encoder.send(batch.inputs, self._device, self._training, generator)
        blocks = tuple(
            self._block(layer, block, self._training and not self._reads_constants(layer, block, batch))
            for layer, block in zip(self._layers, batch.blocks, strict=True)
        )
        batch = replace(batch, blocks=blocks, inputs=inputs)
        return transfer.with_sent(batch, targets(batch, self._device)) if self._training else batch

    def _reads_constants(self, layer: Layer, block: Block, batch: Batch) -> bool:
        """Tell whether the layer aggregates plain features, which take no gradient."""
        features = batch.inputs.types[0].features
        if layer is not self._layers[0] or self._model.encoder.types or features is None:
            return False
        return not layer.goes_by_projection(block, features)

    def _block(self, layer: Layer, block: Block, backward: bool) -> Block:
        """A block that comes twice running, as the whole graph's does, stays on the device."""
        if layer in self._last and self._last[layer][0] is block:
            transfer.note(self._last[layer][2])
        else:
            with transfer.noting() as tensors:
                structure = tuple(
                    _send(part, self._device, backward or (self._training and place > 0))
                    for place, part in enumerate(layer.derive(block))
                )
            self._last[layer] = block, transfer.with_sent(block, (layer, structure)), tensors
        return self._last[layer][1]


def _send(part: Any, device: torch.device, backward: bool) -> Any:
    if isinstance(part, SparseMatrix):
        return part.to(device, backward)
    if isinstance(part, Links):
        return part.to(device)
    return transfer.send(part, device) if isinstance(part, np.ndarray) else part
