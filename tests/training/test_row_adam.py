import pytest
import torch

from gtrain.kernels.backend import using
from gtrain.training.optim.row_adam import RowAdam


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("decay", [0.0, 0.3])
def test_each_row_moves_as_under_an_adam_of_its_own(backend, decay):
    table = torch.nn.Embedding(6, 5, sparse=True)
    rows = [row.clone().requires_grad_() for row in table.weight.detach()]
    ours, theirs = RowAdam(table.parameters(), 0.1, decay), torch.optim.Adam(rows, 0.1, weight_decay=decay)
    for touched in ([0, 1, 1], [1, 2], [0], [4, 0, 1, 4], [2]):
        targets = torch.randn(len(touched), 5)
        for optimiser, found in ((ours, table(torch.tensor(touched))), (theirs, [rows[i] for i in touched])):
            optimiser.zero_grad()
            (torch.stack(list(found)) - targets).square().sum().backward()
            with using(backend):
                optimiser.step()
        torch.testing.assert_close(table.weight, torch.stack(rows))
