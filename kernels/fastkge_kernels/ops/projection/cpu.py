"""The projection on a CPU: three plain products, and one kernel each way for all that follows the first."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastkge_kernels.common.backends import product_dtype
from fastkge_kernels.common.batch_norm import EPS
from fastkge_kernels.common.buffers import empty
from fastkge_kernels.common.cpu.launch import Part, floats, kernel, optional, padded, parts_for, share
from fastkge_kernels.common.cpu.pointers import Pointer, cut
from fastkge_kernels.common.cpu.products import multiply
from fastkge_kernels.common.cpu.target import LANES
from fastkge_kernels.common.cpu.vectors import full, maximum, sqrt, where
from fastkge_kernels.common.operator import Gradients
from fastkge_kernels.ops.projection.problem import Problem
from fastkge_kernels.scoring.cpu.pairs import FEW_QUERIES, pair_scores
from fastkge_kernels.scoring.types import Queries


class _Columns(NamedTuple):
    """A part of either kernel owns a run of vectors of columns, and so all that batch norm sums."""

    hidden: Pointer  # [B, d]: the batch norm's input
    statistics: Pointer  # [2, d]: its mean and variance
    gamma: Pointer
    keep: Pointer
    keep_scale: float
    batch: int
    dim: int
    training: int


def _columns(problem: Problem, hidden: Tensor, statistics: Tensor) -> _Columns:
    tensors = hidden, statistics, floats(problem.gamma), optional(problem.keep, torch.bool)
    return _Columns(*tensors, problem.keep_scale, len(hidden), hidden.shape[1], problem.training)


def _operands(problem: Problem, copies: list[Tensor]) -> list[Tensor]:
    return [copy if copy.numel() else given for given, copy in zip(problem[:2], copies, strict=True)]


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    """The queries, the batch norm's input and statistics, and copies of operands that have another dtype."""
    batch, dim, dtype = problem.features.shape[0], problem.weight.shape[0], product_dtype(problem.precision)
    copies = [empty(*((0,) if given.dtype == dtype else given.shape), dtype=dtype) for given in problem[:2]]
    return [empty(batch, dim), empty(batch, dim), empty(2, dim), *copies]


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    queries, hidden, statistics, *copies = outputs
    for given, copy in zip(problem[:2], copies, strict=True):
        if copy.numel():
            copy.copy_(given)
    (features, weight), (batch, dim) = _operands(problem, copies), hidden.shape
    if batch <= FEW_QUERIES and problem.precision != "bf16":  # a library would first repack the weight
        product = pair_scores(Queries(features), weight)
    else:
        product = multiply(features, weight.T, problem.precision)
    if not problem.training:
        statistics[0], statistics[1] = problem.running_mean, problem.running_var
    _activate[parts_for(padded(dim) // LANES, batch * LANES)](
        queries, product, floats(problem.bias), floats(problem.beta), _columns(problem, hidden, statistics)
    )
    if problem.training:
        problem.norm().track(statistics[0], statistics[1], batch)


def backward(problem: Problem, grads: list[Tensor], saved: list[Tensor]) -> Gradients:
    queries, hidden, statistics, *copies = saved
    (features, weight), (batch, dim) = _operands(problem, copies), hidden.shape
    d_product, small = empty(batch, dim, dtype=weight.dtype), [empty(dim) for _ in range(3)]
    _differentiate[parts_for(padded(dim) // LANES, batch * LANES)](
        d_product, *small, floats(grads[0]), queries, _columns(problem, hidden, statistics)
    )
    return [
        multiply(d_product, weight, problem.precision),
        multiply(d_product.T, features, problem.precision),
        *small,
    ]


@kernel
def _activate(
    part: Part, queries: Pointer, product: Pointer, bias: Pointer, beta: Pointer, columns: _Columns
) -> None:
    hidden, statistics, gamma, keep, keep_scale, batch, dim, training = columns
    for vector in share(part, -(-dim // LANES)):
        at = cut(vector * LANES, dim - vector * LANES)
        sums = squares = full(0.0)
        for row in range(0, batch * dim, dim):
            x = (product + row)[at] + bias[at]
            x = x * (keep + row)[at] * keep_scale if keep else x
            (hidden + row)[at] = x
            sums += x
        if training:
            # The second pass also finds what the first one's rounding left out of the mean.
            guess, sums = sums / batch, full(0.0)
            for row in range(0, batch * dim, dim):
                x = (hidden + row)[at] - guess
                sums += x
                squares += x * x
            rest = sums / batch
            statistics[at], (statistics + dim)[at] = guess + rest, maximum(squares / batch - rest * rest, 0.0)
        mean, gain = statistics[at], gamma[at] / sqrt((statistics + dim)[at] + EPS)
        for row in range(0, batch * dim, dim):
            (queries + row)[at] = maximum(((hidden + row)[at] - mean) * gain + beta[at], 0.0)


@kernel
def _differentiate(
    part: Part, d_product: Pointer, d_bias: Pointer, d_gamma: Pointer, d_beta: Pointer,
    grad: Pointer, queries: Pointer, columns: _Columns,
) -> None:  # fmt: skip
    hidden, statistics, gamma, keep, keep_scale, batch, dim, training = columns
    for vector in share(part, -(-dim // LANES)):
        at = cut(vector * LANES, dim - vector * LANES)
        mean, shrink = statistics[at], 1.0 / sqrt((statistics + dim)[at] + EPS)
        sums = moments = bias_sums = full(0.0)
        for row in range(0, batch * dim, dim):
            g = where((queries + row)[at] > 0.0, (grad + row)[at], 0.0)
            sums += g
            moments += g * ((hidden + row)[at] - mean)
        d_beta[at], d_gamma[at] = sums, moments * shrink
        shift = sums * (training / batch)
        tilt = moments * shrink * shrink * (training / batch)
        gain = gamma[at] * shrink
        for row in range(0, batch * dim, dim):
            g = where((queries + row)[at] > 0.0, (grad + row)[at], 0.0)
            g = (g - shift - ((hidden + row)[at] - mean) * tilt) * gain
            g = g * (keep + row)[at] * keep_scale if keep else g
            (d_product + row)[at] = g
            bias_sums += g
        d_bias[at] = bias_sums
