"""SDFormer's last layer, from the flattened features to the query."""

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Backend, Precision, dispatch
from fastkge_kernels.common.batch_norm import BatchNorm, check_norm
from fastkge_kernels.common.checks import check_tensor
from fastkge_kernels.common.dropout import DropoutMask, unpack_dropout
from fastkge_kernels.common.operator import Operator
from fastkge_kernels.ops.projection import reference
from fastkge_kernels.ops.projection.problem import Problem

_OPERATOR = Operator(Problem, differentiable=5, updates=("running_mean", "running_var"), saves_results=True)
_BACKENDS = {
    **_OPERATOR.on("triton", "cpu"),
    "torch": reference.projection,
    "reference": reference.projection,
}


def projection(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    norm: BatchNorm,
    *,
    training: bool,
    dropout: DropoutMask | None = None,
    backend: Backend = "auto",
    precision: Precision = "fp32",
) -> Tensor:
    """`relu(norm(dropout(features @ weight.T + bias)))`, float32 [B, d].

    Args:
        features: [B, F].
        weight: [d, F].
        bias: [d].
        norm: over [d].
        training: normalise by the batch's statistics, and update the running ones.
        dropout: keeps [B, d].
    """
    device = features.device
    run = dispatch("projection", _BACKENDS, backend, device, precision)
    if features.ndim != 2 or weight.ndim != 2 or weight.numel() == 0:
        raise ValueError(
            f"features must be [B, F] and weight [d, F], with d and F at least 1, "
            f"not {list(features.shape)} and {list(weight.shape)}"
        )
    batch, (dim, width) = features.shape[0], weight.shape
    problem = Problem(features, weight, bias, *norm, *unpack_dropout(dropout), training, precision)
    check_tensor("features", features, (batch, width), device)
    check_tensor("weight", weight, (dim, width), device)
    check_tensor("bias", bias, (dim,), device)
    check_norm("norm", norm, dim, device)
    check_tensor("dropout", problem.keep, (batch, dim), device, torch.bool)
    if training and batch == 1:
        raise ValueError("batch norm needs a batch of at least 2 in training")
    # An empty batch has no statistics and nothing to compute: stock PyTorch gives the shapes.
    queries: Tensor = reference.projection(problem) if batch == 0 else run(problem)
    return queries
