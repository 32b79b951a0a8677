"""Merges the repeated rows of embeddings' gradients without waiting for the device.

torch's `coalesce` waits, to learn how many rows are left. The host knows that from the batches.
"""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from gtrain.graph.batch import Inputs
from gtrain.kernels.jit import Array
from gtrain.models.network import Network


def merge_rows(model: Network, window: list[dict[int, Array]]) -> None:
    """`window` has `members_of` each pass that added to the gradients."""
    by_type = defaultdict(list)
    for members in window:
        for node_type, its in members.items():
            by_type[node_type].append(its)
    for node_type, parts in by_type.items() if model.encoder.types else ():
        embedding = model.encoder.types[node_type].embedding
        if not isinstance(embedding, torch.nn.Embedding) or (gradient := embedding.weight.grad) is None:
            continue
        # Any other gradient, as after a callback's own backward pass, is left to `coalesce`.
        if gradient.is_sparse and gradient._nnz() == len(rows := np.concatenate(parts)):
            touched = np.zeros(len(gradient), bool)
            touched[rows] = True
            embedding.weight.grad = coalesced(gradient, int(np.count_nonzero(touched)))


def members_of(inputs: Inputs) -> dict[int, Array]:
    return {part.node_type: part.members for part in inputs.types}


def coalesced(gradient: Tensor, distinct: int) -> Tensor:
    """Return `gradient.coalesce()`, given the number of its distinct rows."""
    rows, order = gradient._indices()[0].sort()
    places = (rows.diff(prepend=rows[:1]) != 0).cumsum(0)
    values = gradient._values().index_select(0, order)
    sums = values.new_zeros(distinct, values.shape[1]).index_add_(0, places, values)
    merged = rows.new_zeros(distinct).scatter_(0, places, rows)
    return torch.sparse_coo_tensor(
        merged[None], sums, gradient.shape, device=sums.device, check_invariants=False, is_coalesced=True
    )
