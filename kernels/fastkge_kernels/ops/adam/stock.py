"""The `torch` backend: PyTorch's fused AdamW, and the reference on the rows that a step touched."""

from collections.abc import Sequence

import torch
from torch.optim.adam import adam

from fastkge_kernels.ops.adam import reference
from fastkge_kernels.ops.adam.problem import BETA1, BETA2, EPSILON, Gradient, Problem, joined


def update_all(problems: Sequence[Problem]) -> None:
    """They have one rate and one decay. The steps are counted here."""
    rate, decay = problems[0].rate, problems[0].decay
    # The fused kernel ignores strides.
    gradients = [Gradient(p.dense, p.ids, p.rows).summed(p.weight).contiguous() for p in problems]
    weights, means, squares, copies, steps, *_ = map(list, zip(*problems, strict=True))
    adam(
        weights, gradients, means, squares, [], steps,
        fused=True, capturable=rate.is_cuda, amsgrad=False, maximize=False,
        lr=rate, beta1=BETA1, beta2=BETA2, eps=EPSILON, weight_decay=decay, decoupled_weight_decay=True,
    )  # fmt: skip
    for weight, rounded in zip(weights, copies, strict=True):
        if rounded is not None:
            rounded.copy_(weight)


def update_rows(problem: Problem) -> None:
    """Each repeat of an id gets the whole sum and so the same result, which keeps every shape fixed."""
    assert problem.ids is not None
    (ids, order), gradients = problem.ids.sort(), joined(problem.rows)
    first = torch.searchsorted(ids, ids)
    sums = torch.zeros_like(gradients).index_add_(0, first, gradients[order])[first]
    tables = problem.weight, problem.mean, problem.square
    weight, mean, square = touched = [table.index_select(0, ids) for table in tables]
    small = problem._replace(weight=weight, mean=mean, square=square, dense=sums)
    reference.update(small._replace(ids=None, rows=[], touched_only=False))
    for table, rows in zip(tables, touched, strict=True):
        table.index_copy_(0, ids, rows)
