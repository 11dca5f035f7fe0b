"""The projection on Triton kernels: three launches forward, four backward."""

import torch
from torch import Tensor

from fastkge_kernels.common.backends import product_dtype
from fastkge_kernels.common.batch_norm import contiguous_norm
from fastkge_kernels.common.operator import Gradients
from fastkge_kernels.ops.projection.problem import Problem
from fastkge_kernels.ops.projection.triton.activation import activate, activate_backward
from fastkge_kernels.ops.projection.triton.product import multiply


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    """The queries, the batch norm's input, and its statistics."""
    batch, dim = problem.features.shape[0], problem.weight.shape[0]
    return [problem.weight.new_empty(rows, dim, dtype=torch.float32) for rows in (batch, batch, 2)]


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    bf16 = problem.precision == "bf16"
    products = multiply(problem.weight, problem.features.T, torch.float32, bf16, transposed=True, split=True)
    with contiguous_norm(problem.norm()) as norm:
        bias = problem.bias.contiguous()
        activate(products, bias, norm, problem.keep, problem.keep_scale, problem.training, *outputs)


def backward(problem: Problem, grads: list[Tensor], saved: list[Tensor]) -> Gradients:
    features, weight, bf16 = problem.features, problem.weight, problem.precision == "bf16"
    queries, hidden, statistics = saved
    grad_product, *others = activate_backward(
        grads[0].contiguous(), queries, hidden, statistics, problem.gamma.contiguous(),
        problem.keep, problem.keep_scale, problem.training, product_dtype(problem.precision),
    )  # fmt: skip
    grad_features = multiply(weight.T, grad_product.T, features.dtype, bf16, transposed=True)
    return [grad_features, multiply(grad_product.T, features, torch.float32, bf16, transposed=False), *others]
