import numpy as np
import pytest
import torch

from gtrain.kernels.aggregate import aggregate
from gtrain.kernels.rows import Rows
from tests.kernels.test_twins import random_matrix


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
def test_every_width_gives_the_dense_product(stored):
    matrix = random_matrix(2)
    index = np.random.default_rng(0).permutation(60)[:45].astype(np.int32)
    for width in [*range(1, 220), 256, 1433]:
        table = torch.randn(60, width).to(stored)
        expected = torch.from_numpy(matrix.to_scipy().toarray()) @ table[index].float()
        torch.testing.assert_close(aggregate(matrix, Rows(table, index)), expected)
