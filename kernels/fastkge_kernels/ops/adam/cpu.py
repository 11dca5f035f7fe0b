"""Adam on a CPU: one pass over a weight, which sums the gradients of its rows on the way."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastkge_kernels.common.cpu.launch import Part, Scratch, floats, kernel, optional, parts_for, share
from fastkge_kernels.common.cpu.layouts import clear
from fastkge_kernels.common.cpu.pointers import Pointer, lanes
from fastkge_kernels.common.cpu.rows import SPAN, Groups, Pieces, add_rows, checked_run, grouped, pieces_of
from fastkge_kernels.common.cpu.target import LANES
from fastkge_kernels.common.cpu.vectors import sqrt
from fastkge_kernels.ops.adam.problem import BETA1, BETA2, EPSILON, Problem, allocate

__all__ = ["allocate", "forward"]


class _State(NamedTuple):
    weight: Pointer
    mean: Pointer
    square: Pointer
    rounded: Pointer
    kept: float  # what weight decay leaves
    step_size: float
    root_correction: float


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    weight, ids, dense, touched = problem.weight, problem.ids, problem.dense, None
    if not weight.numel():
        return
    held = floats(weight), floats(problem.mean), floats(problem.square)
    # Without rows to sum, a weight is one long column.
    count, width = (weight.numel(), 1) if ids is None else (len(weight), weight.shape[1:].numel())
    checked_run("ids", ids, count)
    if ids is not None and problem.touched_only:
        touched, ids = ids.unique(return_inverse=True)
        count = len(touched)
    if dense is not None:
        dense = dense.contiguous() if dense.dtype == torch.bfloat16 else floats(dense)
    steps, rate = float(problem.steps), float(problem.rate)
    sizes = 1 - rate * problem.decay, rate / (1 - BETA1**steps), (1 - BETA2**steps) ** -0.5
    state, parts = _State(*held, optional(problem.rounded, torch.bfloat16), *sizes), parts_for(count, width)
    _update[parts](
        state, dense, grouped(ids, count), pieces_of(problem.rows), optional(touched, torch.int64),
        Scratch(max(SPAN, width)), count, width,
    )  # fmt: skip
    for original, updated in zip(problem[:3], held, strict=True):
        if updated is not original:
            rows = ... if touched is None else touched
            original[rows] = updated[rows].to(original.dtype)


@kernel
def _update(
    part: Part, state: _State, dense: Pointer, groups: Groups, rows: Pieces, touched: Pointer,
    sums: Pointer, count: int, width: int,
) -> None:  # fmt: skip
    """A part owns a run of the weight's rows, or of the `touched` ones."""
    mine, step = share(part, count), 1 if touched else max(1, SPAN // width)
    clear(sums, -(-step * width // LANES))
    for first in range(mine.start, mine.stop, step):
        end, start = min(first + step, mine.stop), (touched[first] if touched else first) * width
        if groups.starts:
            add_rows(sums, groups, first, end, rows, width)
        weight, mean, square = state.weight + start, state.mean + start, state.square + start
        for at in lanes((end - first) * width):
            gradient = sums[at] + (dense + start)[at] if dense else sums[at]
            sums[at] = 0.0
            new_mean = mean[at] * BETA1 + gradient * (1 - BETA1)
            new_square = square[at] * BETA2 + gradient * gradient * (1 - BETA2)
            change = new_mean * state.step_size / (sqrt(new_square) * state.root_correction + EPSILON)
            new_weight = weight[at] * state.kept - change
            weight[at], mean[at], square[at] = new_weight, new_mean, new_square
            if state.rounded:
                (state.rounded + start)[at] = new_weight
