"""Adam for the rows of a table that a step touched, at a cost that does not grow with the table."""

import torch
from torch import Tensor

from fastkge_kernels.backend import Backend, resolve_backend
from fastkge_kernels.row_adam import reference, torch_backend, triton_backend
from fastkge_kernels.row_adam.moments import Moments
from fastkge_kernels.scoring.types import check_tensor


@torch.no_grad()
def row_adam(
    table: Tensor,
    moments: Moments,
    ids: Tensor,
    gradients: Tensor,
    rate: Tensor,
    *,
    weight_decay: float = 0.0,
    backend: Backend = "auto",
) -> None:
    """One step, in place, for the rows `ids` [M] of `table` [N, ...], whose gradients are [M, ...].

    The gradients of a repeated id are summed. Other rows and their moments stay as they are. `rate` is a
    scalar tensor, so that a CUDA graph can change it. With t = `moments.steps` after its increment:

        mean ← β₁ mean + (1 − β₁) g        square ← β₂ square + (1 − β₂) g²
        row  ← (1 − rate · weight_decay) row − rate · mean / (1 − β₁ᵗ) / (√(square / (1 − β₂ᵗ)) + ε)
    """
    device, shape = table.device, tuple(table.shape)
    check_tensor("ids", ids, (ids.numel(),), device, torch.int64)
    check_tensor("gradients", gradients, (ids.numel(), *shape[1:]), device)
    check_tensor("rate", rate, (), device)
    check_tensor("steps", moments.steps, (), device)
    for name in ("mean", "square"):
        check_tensor(name, getattr(moments, name), shape, device, table.dtype)
    if not all(each.is_contiguous() for each in (table, moments.mean, moments.square)):
        raise ValueError("the table and its moments are updated in place, and must be contiguous")
    moments.steps.add_(1)
    if ids.numel():
        backends = {"reference": reference, "torch": torch_backend, "triton": triton_backend}
        backends[resolve_backend(backend, device)].update(table, *moments, ids, gradients, rate, weight_decay)
