"""LiftNet as the paper states it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkge_kernels.ops.lift.problem import Problem


def lift(problem: Problem) -> Tensor:
    rows, weights, ids, channels, sides, precision = problem
    dtype = torch.promote_types(rows.dtype, torch.float32)
    maps = rows.to(dtype) if ids is None else F.embedding(ids, rows.to(dtype))
    maps = maps.reshape(-1, channels[0], sides[0], sides[0])
    with torch.autocast(rows.device.type, torch.bfloat16, enabled=precision == "bf16"):
        for weight in weights:
            maps = torch.tanh(F.conv_transpose2d(maps, weight.to(dtype)))
    return maps.flatten(1).to(dtype)
