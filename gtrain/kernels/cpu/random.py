"""Counter-based random numbers for kernels: a draw is a function of a seed and a position."""

from typing import Any

import numpy as np

from gtrain.kernels.jit import kernel


@kernel
def bits(seed: int, counter: int) -> Any:
    """Return 64 random bits (SplitMix64; Steele, Lea and Flood 2014)."""
    z = np.uint64(seed) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@kernel
def below(seed: int, counter: int, bound: int) -> Any:
    """Return an integer in [0, bound), for a bound under 2**32."""
    return np.int64(((bits(seed, counter) >> np.uint64(32)) * np.uint64(bound)) >> np.uint64(32))


@kernel
def uniform(seed: int, counter: int) -> Any:
    """Return a float in [0, 1)."""
    return np.float64(bits(seed, counter) >> np.uint64(11)) * 2.0**-53


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(1 << 63))
