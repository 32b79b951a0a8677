from dataclasses import replace

import numpy as np
import pytest
import torch

from gtrain.kernels.ops import aggregate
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


@pytest.mark.parametrize("kind", [np.int32, np.int64])
def test_strided_entries_give_the_dense_product(kind):
    matrix, table = random_matrix(2), torch.randn(45, 16)
    strided = replace(
        matrix, indices=matrix.indices.astype(kind).repeat(2)[::2], values=matrix.values.repeat(2)[::2]
    )
    expected = torch.from_numpy(matrix.to_scipy().toarray()) @ table
    torch.testing.assert_close(aggregate(strided, Rows(table)), expected)
