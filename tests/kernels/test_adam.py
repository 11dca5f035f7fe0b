import pytest
import torch

from fastkge_kernels import Moments, row_adam
from tests.harness.devices import ALL, DEVICE


def fresh(table):
    return Moments(torch.zeros_like(table), torch.zeros_like(table), table.new_zeros(()))


@pytest.mark.parametrize("backend", ALL)
def test_steps_are_those_of_torchs_sparse_adam(backend):
    stock = torch.nn.Embedding(30, 5, sparse=True, device=DEVICE)
    optimizer = torch.optim.SparseAdam(stock.parameters(), lr=0.1)
    table = stock.weight.detach().clone()
    moments = fresh(table)
    for _ in range(4):
        ids, gradients = torch.randint(25, (12,), device=DEVICE), torch.randn(12, 5, device=DEVICE)
        optimizer.zero_grad()
        stock(ids).backward(gradients)
        optimizer.step()
        row_adam(table, moments, ids, gradients, table.new_tensor(0.1), backend=backend)
    torch.testing.assert_close(table, stock.weight.detach(), rtol=1e-4, atol=1e-4)
    assert torch.equal(table[25:], stock.weight[25:])


def test_the_kernel_leaves_other_memory_alone_when_an_id_is_out_of_range():
    memory = torch.zeros(5, 4, device=DEVICE)
    table, ids = memory[1:4], torch.tensor([-1, 3, 1], device=DEVICE)
    row_adam(table, fresh(table), ids, torch.ones_like(table), table.new_tensor(1.0), backend="triton")
    assert memory.any(1).tolist() == [False, False, True, False, False]


def test_a_strided_table_is_refused():
    table = torch.zeros(4, 3).T
    with pytest.raises(ValueError, match="contiguous"):
        row_adam(table, fresh(table), torch.tensor([0]), torch.ones(1, 4), torch.tensor(1.0))


def test_other_rows_of_a_float64_table_keep_every_bit():
    table = torch.randn(4, 3, dtype=torch.float64)
    before = table.clone()
    row_adam(table, fresh(table), torch.tensor([2]), torch.ones(1, 3), torch.tensor(1.0))
    assert (table != before).any(1).tolist() == [False, False, True, False]
