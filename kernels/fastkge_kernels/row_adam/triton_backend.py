"""The `fastkge::row_adam` operator."""

import torch
from torch import Tensor


@torch.library.custom_op("fastkge::row_adam", mutates_args=("table", "mean", "square"))
def update(
    table: Tensor, mean: Tensor, square: Tensor, steps: Tensor,
    ids: Tensor, gradients: Tensor, rate: Tensor, decay: float,
) -> None:  # fmt: skip
    from fastkge_kernels.row_adam.kernels.update import update_rows

    sorted_ids, order = ids.contiguous().sort(stable=True)
    update_rows(table, mean, square, steps, sorted_ids, order, gradients.contiguous(), rate, decay)
