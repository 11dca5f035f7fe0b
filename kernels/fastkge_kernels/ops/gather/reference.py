"""Indexing, in stock PyTorch."""

import torch
from torch import Tensor

from fastkge_kernels.ops.gather.problem import Problem


def gather(problem: Problem) -> Tensor:
    rows = problem.table.index_select(0, problem.ids)
    return rows.to(torch.promote_types(rows.dtype, torch.float32))
