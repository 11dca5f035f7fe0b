"""Row-wise Adam: a sort and one launch."""

from torch import Tensor

from fastkge_kernels.ops.adam.problem import Problem, allocate, joined
from fastkge_kernels.ops.adam.triton.update import update_rows

__all__ = ["allocate", "forward"]


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    weight, mean, square, _, steps, rate, _, ids, rows, decay, _ = problem
    sorted_ids, order = ids.contiguous().sort(stable=True)
    update_rows(weight, mean, square, steps, sorted_ids, order, joined(rows).contiguous(), rate, decay)
