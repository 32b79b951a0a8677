"""Inference over sampled batches."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from gtrain.dataloaders.loader import Loader
from gtrain.errors import InputError
from gtrain.graph.batch import Batch, features_kept
from gtrain.graph.pieces import AT_ONCE, pieces_of
from gtrain.inference import tables
from gtrain.inference.chunked import evaluating
from gtrain.kernels.jit import Array
from gtrain.models.network import Network
from gtrain.models.sending import Sender
from gtrain.ranks import ALONE, Ranks


def loader_pass(model: Network, loader: Loader, ranks: Ranks = ALONE) -> Tensor:
    ahead = Sender(model, training=False).ahead
    with (
        features_kept(loader.graph, model.device),
        loader.feed(model.hops, False, [0], share=ranks.share, ahead=ahead) as feed,
    ):
        return sampled_pass(model, feed.next_epoch()[1], loader.nodes, ranks)


def sampled_pass(model: Network, batches: Iterable[Batch], asked: Array, ranks: Ranks = ALONE) -> Tensor:
    """Return fp32 logits for `asked`, in that order. All ranks' batches must output each of them once."""
    distinct, outputs = np.unique(asked), [np.empty(0, np.int32)]
    table = tables.zeros(len(distinct), [*model.each_stage()][-1].layer.outputs)
    with evaluating(model):
        for nodes, logits in _answers(model, batches):
            outputs.append(nodes)
            table[np.searchsorted(distinct, nodes).clip(max=len(table) - 1)] = logits
    nodes = np.sort(np.concatenate(ranks.gather("sampled batches", np.concatenate(outputs))))
    if not np.array_equal(nodes, distinct):
        raise InputError(
            f"The sampler's batches output {len(nodes)} nodes ({len(np.unique(nodes))} distinct) for "
            f"{len(distinct)} asked. Outside training, a sampler must output each asked node once."
        )
    for span in pieces_of(table):
        ranks.add_up(table[span])  # each row is zero on all ranks but one
    return table if np.array_equal(asked, distinct) else tables.taken(table, distinct.searchsorted(asked))


def _answers(model: Network, batches: Iterable[Batch]) -> Iterator[tuple[Array, Tensor]]:
    """Yield output nodes and their logits on the host, of several batches: a copy waits for the device."""
    nodes, logits, floats = [], [], 0
    for batch in batches:
        nodes.append(batch.output_nodes)
        logits.append(model(batch).clone())  # frees the reused buffer
        if (floats := floats + logits[-1].numel()) >= AT_ONCE:
            yield np.concatenate(nodes), torch.cat(logits).cpu()
            nodes, logits, floats = [], [], 0
    if nodes:
        yield np.concatenate(nodes), torch.cat(logits).cpu()
