"""Draws of neighbours. `ops` says what they give."""

import triton
import triton.language as tl
from torch import Tensor

from gtrain.kernels import cuda

_TILE = 512  # picks that a program of the uniform draw holds
_EDGES = 128  # that a program of LABOR's draw reads at once


def uniform(lows: Tensor, sizes: Tensor, starts: Tensor, seed: Tensor, edges: Tensor, most: int) -> Tensor:
    places = max(2, triton.next_power_of_2(most))
    runs, arrays = min(_TILE // places, 64), (lows, sizes, starts, seed, edges)
    pick_uniformly[(triton.cdiv(len(lows), runs),)](
        *arrays, len(lows), len(edges), most, places, runs, **cuda.OPTIONS
    )
    return edges


def lowest(
    lows: Tensor,
    sizes: Tensor,
    starts: Tensor,
    seed: Tensor,
    edges: Tensor,
    sources: Tensor,
    relations: Tensor | None,
) -> Tensor:
    arrays = lows, sizes, starts, seed, edges, sources, relations
    pick_lowest[(len(lows),)](*arrays, len(edges), _EDGES, num_warps=1, **cuda.OPTIONS)
    return edges


@triton.jit
def _bits(seed: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """SplitMix64, as in `cpu/random.py`."""
    z = seed.to(tl.uint64) + (counter + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit(do_not_specialize=["runs", "room"])
def pick_uniformly(
    lows: tl.tensor,
    sizes: tl.tensor,
    starts: tl.tensor,
    seed: tl.tensor,
    edges: tl.tensor,
    runs: tl.tensor,
    room: tl.tensor,
    MOST: tl.constexpr,
    PLACES: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)
    real, place = run < runs, tl.arange(0, PLACES)[None, :]
    size, start = tl.load(sizes + run, real, 0), tl.load(starts + run, real, 0)
    count, key = tl.load(starts + run + 1, real, 0) - start, tl.load(seed)
    picks = tl.full((RUNS, PLACES), -1, tl.int32)
    ranks = tl.zeros((RUNS, PLACES), tl.int32)
    for i in range(MOST):
        top = size - count + i
        pick = (((_bits(key, start + i) >> 32) * (top + 1).to(tl.uint64)) >> 32).to(tl.int32)
        taken = tl.sum((picks == pick[:, None]).to(tl.int32), 1) > 0
        pick = tl.where(taken, top.to(tl.int32), pick)[:, None]
        lower = tl.sum(((place < i) & (picks < pick)).to(tl.int32), 1)[:, None]
        ranks = tl.where(place == i, lower, ranks + ((picks > pick) & (i < count)[:, None]).to(tl.int32))
        picks = tl.where(place == i, pick, picks)
    at = start[:, None] + ranks
    wanted = (place < count[:, None]) & (count <= MOST)[:, None] & (at < room)
    tl.store(edges + at, tl.load(lows + run, real, 0)[:, None] + picks, wanted)


@triton.jit
def _numbers(
    sources: tl.tensor, relations: tl.tensor, key: tl.tensor, edge: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """Return the number that each edge's source has drawn, or more than any past the `end`."""
    counter = tl.load(sources + edge, edge < end, 0).to(tl.int64)
    if relations is not None:
        counter += tl.load(relations + edge, edge < end, 0).to(tl.int64) << 32
    return tl.where(edge < end, (_bits(key, counter) >> 11).to(tl.int64), 1 << 53)


@triton.jit(do_not_specialize=["room"])
def pick_lowest(
    lows: tl.tensor,
    sizes: tl.tensor,
    starts: tl.tensor,
    seed: tl.tensor,
    edges: tl.tensor,
    sources: tl.tensor,
    relations: tl.tensor,
    room: tl.tensor,
    EDGES: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64)
    low, size, key = tl.load(lows + run), tl.load(sizes + run), tl.load(seed)
    place, stop, end = tl.load(starts + run), tl.load(starts + run + 1), low + size
    # Raise the threshold to the next number, once for each edge to keep.
    rounds = tl.where(stop - place < size, stop - place, 0)
    threshold = tl.where(stop - place < size, tl.full((), -1, tl.int64), (1 << 53) - 1)
    while rounds > 0:
        least, at = tl.full((EDGES,), 1 << 53, tl.int64), low
        while at < end:
            number = _numbers(sources, relations, key, at + tl.arange(0, EDGES), end)
            least = tl.where((number > threshold) & (number < least), number, least)
            at += EDGES
        threshold = tl.min(least, 0)
        rounds -= 1
    while low < end:
        edge = low + tl.arange(0, EDGES)
        chosen = _numbers(sources, relations, key, edge, end) <= threshold
        into = place + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(edges + into, edge, chosen & (into < stop) & (into < room))
        place += tl.sum(chosen.to(tl.int32), 0)
        low += EDGES
