"""The projection in stock PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkge_kernels.common.dropout import dropped
from fastkge_kernels.ops.projection.problem import Problem


def projection(problem: Problem) -> Tensor:
    features, weight, bf16 = problem.features, problem.weight, problem.precision == "bf16"
    with torch.autocast(features.device.type, torch.bfloat16, enabled=bf16):
        hidden = F.linear(features if bf16 else features.to(weight.dtype), weight, problem.bias)
    hidden = dropped(hidden.to(weight.dtype), problem.keep, problem.keep_scale)
    return F.relu(problem.norm().apply(hidden, problem.training))
