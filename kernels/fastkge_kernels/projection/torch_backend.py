"""The reference, with its float32 products on a CPU sent to oneDNN. Its bf16 products already go there."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastkge_kernels.backend import Precision
from fastkge_kernels.batch_norm import BatchNorm
from fastkge_kernels.dropout import DropoutMask
from fastkge_kernels.projection import reference
from fastkge_kernels.rank.onednn import linear


def projection(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    norm: BatchNorm,
    training: bool,
    dropout: DropoutMask | None,
    precision: Precision,
) -> Tensor:
    if precision == "bf16" or not features.is_cpu or torch.compiler.is_compiling():
        return reference.projection(features, weight, bias, norm, training, dropout, precision)
    with torch.autocast("cpu", enabled=False):
        hidden = _Product.apply(features.float(), weight.float()) + bias
    return reference.activate(hidden.to(weight.dtype), norm, training, dropout)


class _Product(torch.autograd.Function):
    """`features @ weight.T`."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(features, weight)
        return linear(features, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        features, weight = ctx.saved_tensors
        return linear(grad, weight.T), linear(grad.T.contiguous(), features.T)
