"""LiftNet as the paper states it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkge_kernels.backend import Precision
from fastkge_kernels.lift.plan import LiftPlan


def lift(
    rows: Tensor, weights: Sequence[Tensor], plan: LiftPlan, ids: Tensor | None, precision: Precision
) -> Tensor:
    maps = rows if ids is None else F.embedding(ids, rows)
    maps = maps.reshape(-1, plan.channels[0], plan.sides[0], plan.sides[0])
    with torch.autocast(rows.device.type, torch.bfloat16, enabled=precision == "bf16"):
        for weight in weights:
            maps = torch.tanh(F.conv_transpose2d(maps, weight))
    return maps.flatten(1).to(rows.dtype)
