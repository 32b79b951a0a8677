"""The memory that training the weights takes, whatever the batches."""

import torch
from torch import nn

from gtrain.errors import InputError
from gtrain.graph.graph import Graph
from gtrain.memory import limit, resident, scratch
from gtrain.models.config import ModelConfig
from gtrain.training.config import TrainConfig
from gtrain.training.optim.groups import embedding_tables

_FEWER = "Or lower model.hidden, or set model.embeddings=none."


def weight_bytes(model: nn.Module) -> tuple[int, int]:
    """Return the sizes of the dense weights and of the embeddings."""
    tables = sum(table.nbytes for table in embedding_tables(model))
    return sum(parameter.nbytes for parameter in model.parameters()) - tables, tables


def reserved(model: nn.Module, config: TrainConfig) -> int:
    """Return what training adds to the weights. Dense ones have a gradient, and its next addend."""
    dense, tables = weight_bytes(model)
    return _copies(config) * (dense + tables) + 2 * dense


def _copies(config: TrainConfig) -> int:
    """Two moments and the best weights; a moving average, and the weights that it stands in for."""
    return 3 + 2 * bool(config.ema_decay)


def check_embeddings(graph: Graph, model: ModelConfig, config: TrainConfig, device: torch.device) -> None:
    """Refuse embeddings that cannot be trained, before they are made. They never go to disk."""
    kinds = enumerate(graph.node_types)
    if not (nodes := sum(kind.count for n, kind in kinds if kind.features is None and model.embeds(n))):
        return
    size = 4 * nodes * model.hidden * (1 + _copies(config))
    what = f"Training the embeddings of {nodes:,} nodes without features"
    if device.type == "cpu":
        try:
            limit.need(size, what)
        except InputError as error:
            raise InputError(f"{error} {_FEWER}") from None
    elif size > (room := resident.room(device)):
        raise InputError(
            f"{what} needs {scratch.mib(size)} on {device}, which has room for {scratch.mib(max(room, 0))}. "
            f"Raise memory, or use device=cpu. {_FEWER}"
        )
