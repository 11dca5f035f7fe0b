"""AdamW as its formula reads."""

import torch

from fastkge_kernels.ops.adam.problem import BETA1, BETA2, EPSILON, Gradient, Problem


def update(problem: Problem) -> None:
    weight, mean, square, rounded, steps, rate, dense, ids, rows, decay, touched_only = problem
    gradient = Gradient(dense, ids, rows).summed(weight)
    moves = torch.full_like(weight, not touched_only, dtype=torch.bool)
    moves = moves if ids is None else moves.index_fill_(0, ids, True)
    mean.copy_(torch.where(moves, BETA1 * mean + (1 - BETA1) * gradient, mean))
    square.copy_(torch.where(moves, BETA2 * square + (1 - BETA2) * gradient**2, square))
    change = rate * mean / (1 - BETA1**steps) / ((square / (1 - BETA2**steps)).sqrt() + EPSILON)
    weight.sub_(torch.where(moves, change + rate * decay * weight, 0))
    if rounded is not None:
        rounded.copy_(weight)
