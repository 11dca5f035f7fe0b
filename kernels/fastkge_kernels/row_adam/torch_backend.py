"""Gather the distinct rows, update them as a small table, and put them back."""

import torch
from torch import Tensor

from fastkge_kernels.row_adam.moments import BETA1, BETA2, EPSILON


def sum_repeats(ids: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct ids, and the summed gradient of each."""
    rows, places = ids.unique(return_inverse=True)
    return rows, gradients.new_zeros(len(rows), *gradients.shape[1:]).index_add_(0, places, gradients)


def _update(
    table: Tensor, mean: Tensor, square: Tensor, steps: Tensor,
    ids: Tensor, gradients: Tensor, rate: Tensor, decay: float,
) -> None:  # fmt: skip
    rows, gradient = sum_repeats(ids, gradients.to(table.dtype))
    weights, means, squares = (each.index_select(0, rows) for each in (table, mean, square))
    mean.index_copy_(0, rows, means.lerp_(gradient, 1 - BETA1))
    square.index_copy_(0, rows, squares.mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2))
    count = float(steps)
    weights.mul_(1 - float(rate) * decay)
    spread = squares.div_(1 - BETA2**count).sqrt_().add_(EPSILON)
    table.index_copy_(0, rows, weights.addcdiv_(means, spread, value=-float(rate) / (1 - BETA1**count)))


# The number of distinct rows depends on the data, so `torch.compile` sees one operator.
update = torch.library.custom_op(
    "fastkge::row_adam_gathered", _update, mutates_args=("table", "mean", "square")
)
