"""Indexing, in stock PyTorch."""

from torch import Tensor

from fastkge_kernels.ops.gather.problem import Problem


def gather(problem: Problem) -> Tensor:
    return problem.table.index_select(0, problem.ids)
