"""The size and the number of an epoch's batches."""

import logging
from collections.abc import Callable

import numpy as np
import torch

from gtrain.dataloaders.loader import Loader
from gtrain.errors import InputError
from gtrain.graph.batch import Batch
from gtrain.memory import transfer
from gtrain.training.config import TrainConfig

_CLOSE_ENOUGH = 1.1


def first_batch(loader: Loader, hops: int) -> Batch | None:
    """Return the run's first batch that has a node to train on, or None if the first epoch has none."""
    for place in range(len(loader._plan(hops, True, 0))):
        with loader.feed(hops, True, [0], skip=place, limit=place + 1) as feed:
            if (batch := next(feed.next_epoch()[1])).scored.any():
                return batch
    return None


def in_flight(loader: Loader, config: TrainConfig, device: torch.device) -> int:
    """Return how many batches lie in the device's memory at once. A GPU has a captured step's copy too."""
    others = 1 if transfer.is_remote(device) else 2 * loader.config.threads
    return loader.config.prefetch + config.micro_batch + others


def batch_limit(config: TrainConfig, loader: Loader, hops: int) -> int | None:
    """Return how many of an epoch's batches are trained on, or None for all."""
    if not config.drop_last:
        return config.max_batches
    size, count = getattr(loader.sampler, "batch_size", None), len(np.unique(loader.nodes))
    sizes = [len(item) if isinstance(item, np.ndarray) else 0 for item in loader._plan(hops, True, 0)]
    if size is None or sum(sizes) != count or set(sizes[:-1]) - {size}:
        raise InputError(
            "train.drop_last needs a sampler that cuts the training nodes into batches of "
            "sampler.batch_size, such as neighbor. Remove it."
        )
    if count < size:
        raise InputError(
            f"train.drop_last leaves no batch: there are {count} training nodes, and "
            f"sampler.batch_size={size}. Lower that, or remove train.drop_last."
        )
    return min(count // size, config.max_batches or count)


def with_largest_batches(loader: Loader, hops: int, fits: Callable[[Loader], bool]) -> Loader:
    """Double the batch size until it does not fit, and then close in to within a tenth."""
    if "batch_size" not in type(loader.sampler).model_fields:
        raise InputError("train.find_batch_size needs a sampler that has a sampler.batch_size. Remove it.")
    most = len(np.unique(loader.nodes))
    good, bad = 0, most + 1
    while bad > max(good + 1, good * _CLOSE_ENOUGH) or good < most < bad:
        size = min(max(2 * good, 64), most) if bad > most else (good + bad) // 2
        good, bad = (size, bad) if fits(_resized(loader, hops, size)) else (good, size)
    if not good:
        raise InputError("Not even sampler.batch_size=1 fits. Raise memory, or sample fewer neighbours.")
    logging.getLogger("gtrain").info(f"The largest batches that fit: sampler.batch_size={good}.")
    return _resized(loader, hops, good)


def _resized(loader: Loader, hops: int, size: int) -> Loader:
    sampler = loader.sampler.model_copy(update={"batch_size": size})
    sampler = sampler.resolved(loader.graph, hops) if hops else sampler  # other keys may follow the size
    options = {"seed": loader.seed, "inductive": loader.inductive, **dict(loader.config)}
    return Loader(loader.graph, sampler, loader.nodes, **options)
