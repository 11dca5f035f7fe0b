"""Dense AdamW, kept only where a row was touched."""

import torch
from torch import Tensor

from fastkge_kernels.row_adam.moments import BETA1, BETA2, EPSILON


def update(
    table: Tensor, mean: Tensor, square: Tensor, steps: Tensor,
    ids: Tensor, gradients: Tensor, rate: Tensor, decay: float,
) -> None:  # fmt: skip
    gradient = torch.zeros_like(table).index_add_(0, ids, gradients.to(table.dtype))
    touched = torch.zeros_like(table, dtype=torch.bool).index_fill_(0, ids, True)
    mean.copy_(torch.where(touched, BETA1 * mean + (1 - BETA1) * gradient, mean))
    square.copy_(torch.where(touched, BETA2 * square + (1 - BETA2) * gradient**2, square))
    change = rate * mean / (1 - BETA1**steps) / ((square / (1 - BETA2**steps)).sqrt() + EPSILON)
    table.sub_(torch.where(touched, change + rate * decay * table, 0))
