"""The projection on Triton kernels: three launches forward, four backward.

`register_autograd` refuses an operator that mutates its inputs, as this one does the running statistics,
so an `autograd.Function` joins the two operators.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastkge_kernels.backend import Precision
from fastkge_kernels.batch_norm import BatchNorm, contiguous_norm, unpack_dropout
from fastkge_kernels.dropout import DropoutMask


def projection(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    norm: BatchNorm,
    training: bool,
    dropout: DropoutMask | None,
    precision: Precision,
) -> Tensor:
    keep, keep_scale = unpack_dropout(dropout)
    queries: Tensor = _Projection.apply(
        features, weight, bias, *norm, keep, keep_scale, training, precision == "bf16"
    )
    return queries


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        features, weight, _, gamma, _, _, _, keep, *ctx.settings = inputs
        queries: Tensor
        queries, hidden, statistics = _forward(*[x.detach() if isinstance(x, Tensor) else x for x in inputs])
        ctx.save_for_backward(features, weight, gamma, queries, hidden, statistics, keep)
        return queries

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_queries: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(grad_queries, *ctx.saved_tensors, *ctx.settings), *[None] * 6


@torch.library.custom_op("fastkge::projection", mutates_args=("running_mean", "running_var"))
def _forward(
    features: Tensor, weight: Tensor, bias: Tensor,
    gamma: Tensor, beta: Tensor, running_mean: Tensor, running_var: Tensor,
    keep: Tensor | None, keep_scale: float, training: bool, bf16: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    from fastkge_kernels.projection.kernels.activation import activate
    from fastkge_kernels.projection.kernels.product import multiply

    products = multiply(weight, features.T, torch.float32, bf16, transposed=True, split=True)
    with contiguous_norm(BatchNorm(gamma, beta, running_mean, running_var)) as norm:
        return activate(products, bias.contiguous(), norm, keep, keep_scale, training)


@_forward.register_fake
def _(features: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, ...]:
    batch, dim = features.shape[0], weight.shape[0]
    return tuple(weight.new_empty(rows, dim, dtype=torch.float32) for rows in (batch, batch, 2))


@torch.library.custom_op("fastkge::projection_backward", mutates_args=())
def _backward(
    grad_queries: Tensor, features: Tensor, weight: Tensor, gamma: Tensor,
    queries: Tensor, hidden: Tensor, statistics: Tensor,
    keep: Tensor | None, keep_scale: float, training: bool, bf16: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    from fastkge_kernels.projection.kernels.activation import activate_backward
    from fastkge_kernels.projection.kernels.product import multiply

    grad_product, grad_bias, grad_gamma, grad_beta = activate_backward(
        grad_queries.contiguous(), queries, hidden, statistics, gamma.contiguous(),
        keep, keep_scale, training, torch.bfloat16 if bf16 else torch.float32,
    )  # fmt: skip
    grad_features = multiply(weight.T, grad_product.T, features.dtype, bf16, transposed=True)
    grad_weight = multiply(grad_product.T, features, torch.float32, bf16, transposed=False)
    return grad_features, grad_weight, grad_bias, grad_gamma, grad_beta


@_backward.register_fake
def _(
    grad_queries: Tensor, features: Tensor, weight: Tensor, gamma: Tensor, *_: object
) -> tuple[Tensor, ...]:
    parameters = (like.new_empty(like.shape, dtype=torch.float32) for like in (weight, gamma, gamma, gamma))
    return features.new_empty(features.shape), *parameters
