"""A launch and a small merge for each pass of `top_k`."""

from torch import Tensor

from fastkge_kernels.ops.top_k.problem import Problem, allocate
from fastkge_kernels.ops.top_k.triton.select import best_keys, unpack
from fastkge_kernels.scoring.types import Queries, known_answers

__all__ = ["allocate", "forward"]


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    queries = Queries(problem.vectors, problem.metric, problem.normals, problem.margin)
    known = known_answers(problem.starts, problem.ends, problem.answers)
    keys = best_keys(queries, known, problem.rows, problem.bias, problem.first, problem.k, problem.best)
    if problem.last:
        unpack(keys.contiguous(), *outputs)
    else:
        outputs[1].copy_(keys)
