import numpy as np
import pytest
from scipy.stats import chisquare

from gtrain.dataloaders.neighbor import drawn_starts, pick_uniformly

DRAWS = 4000


@pytest.mark.parametrize("size", [6, 63, 64, 65, 200])  # one word of bits holds up to 64
def test_picks_are_distinct_rising_and_uniform(size):
    lows = np.full(DRAWS, 2**33)
    picks = pick_uniformly(lows, lows + size, drawn_starts(np.full(DRAWS, size), np.int64(5)), 1)
    picks = picks.reshape(DRAWS, 5) - 2**33
    assert (np.diff(picks) > 0).all() and picks.min() == 0 and picks.max() == size - 1
    assert chisquare(np.bincount(picks.ravel())).pvalue > 0.001
