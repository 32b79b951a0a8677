"""Draws of edges in plain torch. `ops` says what they give."""

import torch
from torch import Tensor

from gtrain.kernels.tensor_matrix import Sizer, compacted, entry_rows, ranges


def bits(seed: Tensor, counter: Tensor) -> Tensor:
    """SplitMix64, as in `cpu/random.py`, in int64: torch has no unsigned arithmetic."""
    z = seed + (counter + 1) * (0x9E3779B97F4A7C15 - 2**64)
    z = (z ^ _shifted(z, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    z = (z ^ _shifted(z, 27)) * (0x94D049BB133111EB - 2**64)
    return z ^ _shifted(z, 31)


def _shifted(z: Tensor, places: int) -> Tensor:
    """A right shift that brings in zeros."""
    return (z >> places) & ((1 << (64 - places)) - 1)


def pick_uniformly(
    lows: Tensor, sizes: Tensor, starts: Tensor, seed: Tensor, edges: Tensor, most: int
) -> Tensor:
    room = len(edges)
    place, counts = torch.arange(most, device=lows.device), starts.diff()[:, None]
    tops, at = sizes[:, None] - counts + place, starts[:-1, None] + place
    picks = _shifted(_shifted(bits(seed, at), 32) * (tops + 1), 32)
    for i in range(1, most):
        taken = (picks[:, :i] == picks[:, i, None]).any(dim=1)
        picks[:, i] = torch.where(taken, tops[:, i], picks[:, i])
    wanted = (place < counts) & (counts <= most)
    picks = lows[:, None] + torch.where(wanted, picks, 1 << 62).sort(dim=1).values
    into = torch.where(wanted, at, room).clamp(max=room)
    return torch.cat([edges, edges[:1]]).scatter_(0, into.flatten(), picks.flatten())[:room]


def pick_lowest(
    lows: Tensor,
    sizes: Tensor,
    starts: Tensor,
    seed: Tensor,
    room: int,
    sources: Tensor,
    relations: Tensor | None,
    sizer: Sizer,
) -> Tensor:
    indptr, edges = ranges(lows, sizes, sizer(sizes.sum(), len(sources)))
    runs, counters = entry_rows(indptr, len(edges)), sources[edges].long()
    if relations is not None:
        counters = counters + (relations[edges].long() << 32)
    order = _shifted(bits(seed, counters), 11).argsort()
    order = order[runs[order].argsort(stable=True)]  # by run, and within it by number
    ranks = torch.arange(len(edges), device=edges.device) - indptr[runs]
    keep = torch.empty_like(order, dtype=torch.bool).scatter_(
        0, order, ranks < starts.diff(append=starts[-1:])[runs]
    )
    return compacted(edges, keep, keep.cumsum(0) - 1, room, 0)
