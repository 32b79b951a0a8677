"""The memory that training the weights takes, whatever the batches."""

from gtrain.models.network import Network
from gtrain.training.config import TrainConfig
from gtrain.training.groups import embedding_tables


def weight_bytes(model: Network) -> tuple[int, int]:
    """Return the sizes of the dense weights and of the embeddings."""
    tables = sum(table.nbytes for table in embedding_tables(model))
    return sum(parameter.nbytes for parameter in model.parameters()) - tables, tables


def reserved(model: Network, config: TrainConfig) -> int:
    """Return what training adds to the weights. Dense ones have a gradient, and its next addend."""
    dense, tables = weight_bytes(model)
    return _copies(config) * (dense + tables) + 2 * dense


def _copies(config: TrainConfig) -> int:
    """Two moments and the best weights; a moving average, and the weights that it stands in for."""
    return 3 + 2 * bool(config.ema_decay)
