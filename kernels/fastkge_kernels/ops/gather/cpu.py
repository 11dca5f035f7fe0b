"""`gather` on a CPU. The table's gradient is written in one pass, with no fill before it."""

from torch import Tensor

from fastkge_kernels.common.buffers import empty
from fastkge_kernels.common.cpu.rows import checked_run, fetch_rows, sum_rows
from fastkge_kernels.common.operator import Gradients
from fastkge_kernels.ops.gather.problem import Problem


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    return [empty(problem.ids.shape[0], *problem.table.shape[1:], dtype=problem.table.dtype)]


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    checked_run("ids", problem.ids, len(problem.table))
    fetch_rows(problem.table, problem.ids, outputs[0])


def backward(problem: Problem, grads: list[Tensor], saved: list[Tensor]) -> Gradients:
    return [sum_rows(grads[0], problem.ids, len(problem.table))]
