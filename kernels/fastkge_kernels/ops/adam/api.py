"""AdamW in place, for whole weights or for the rows of a table that a step touched."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Backend, dispatch
from fastkge_kernels.common.checks import check_ids, check_tensor
from fastkge_kernels.common.operator import Operator
from fastkge_kernels.ops.adam import reference, stock
from fastkge_kernels.ops.adam.problem import Gradient, Moments, Problem

_OPERATOR = Operator(Problem, updates=("weight", "mean", "square", "rounded"), results=0)
_BY_ROWS = {**_OPERATOR.on("triton", "cpu"), "torch": stock.update_rows, "reference": reference.update}


def _one_by_one(update: Callable[[Problem], None], problems: Sequence[Problem]) -> None:
    for problem in problems:
        problem.steps.add_(1)
        update(problem)


_WHOLE: dict[str, Callable[[Sequence[Problem]], None]] = {
    "cpu": partial(_one_by_one, _BY_ROWS["cpu"]),
    "torch": stock.update_all,
    "reference": partial(_one_by_one, reference.update),
}


@torch.no_grad()
def adam(
    weights: Sequence[Tensor],
    moments: Sequence[Moments],
    gradients: Sequence[Gradient],
    rate: Tensor,
    *,
    weight_decay: float = 0.0,
    rounded: Sequence[Tensor | None] | None = None,
    backend: Backend = "auto",
) -> None:
    """One step, in place, for every number of `weights`, by the formula of `row_adam`.

    Where `rounded` holds a bf16 tensor for a weight, the new weight is also written there.
    """
    run = dispatch("adam", _WHOLE, backend, rate.device)
    each = zip(weights, moments, gradients, rounded or [None] * len(weights), strict=True)
    if problems := [_checked(*one, rate, weight_decay, touched_only=False) for one in each]:
        run(problems)


@torch.no_grad()
def row_adam(
    table: Tensor,
    moments: Moments,
    ids: Tensor,
    gradients: Tensor | Sequence[Tensor],
    rate: Tensor,
    *,
    weight_decay: float = 0.0,
    backend: Backend = "auto",
) -> None:
    """One step, in place, for the rows `ids` [M] of `table` [N, ...], whose gradients are [M, ...].

    The gradients may come in several tensors, end to end. Those of a repeated id are summed. Other rows
    and their moments stay as they are. `rate` is a scalar tensor, so that a CUDA graph can change it.
    With t = `moments.steps` after its increment:

        mean ← β₁ mean + (1 − β₁) g        square ← β₂ square + (1 − β₂) g²
        row  ← (1 − rate · weight_decay) row − rate · mean / (1 − β₁ᵗ) / (√(square / (1 − β₂ᵗ)) + ε)
    """
    run = dispatch("row_adam", _BY_ROWS, backend, table.device)
    pieces = [gradients] if isinstance(gradients, Tensor) else gradients
    problem = _checked(
        table, moments, Gradient(None, ids, pieces), None, rate, weight_decay, touched_only=True
    )
    moments.steps.add_(1)
    if ids.numel():
        run(problem)


def _checked(
    weight: Tensor,
    moments: Moments,
    gradient: Gradient,
    rounded: Tensor | None,
    rate: Tensor,
    decay: float,
    touched_only: bool,
) -> Problem:
    (mean, square, steps), (dense, ids, rows), device, shape = moments, gradient, weight.device, weight.shape
    check_ids("ids", ids, device)
    for piece in rows:
        check_tensor("gradients", piece, (*piece.shape[:1], *shape[1:]), device)
    given, wanted = sum([piece.shape[0] for piece in rows]), 0 if ids is None else ids.shape[0]
    if given != wanted:
        raise ValueError(f"gradients must have a row for each of {wanted} ids, not {given}")
    check_tensor("a dense gradient", dense, shape, device)
    check_tensor("rate", rate, (), device)
    check_tensor("steps", steps, (), device)
    check_tensor("mean", mean, shape, device, weight.dtype)
    check_tensor("square", square, shape, device, weight.dtype)
    check_tensor("rounded", rounded, shape, device, torch.bfloat16)
    if not all([each is None or each.is_contiguous() for each in (weight, mean, square, rounded)]):
        raise ValueError("a weight and its moments are updated in place, and must be contiguous")
    return Problem(
        weight, mean, square, rounded, steps, rate, dense, ids, list(rows), float(decay), touched_only
    )
