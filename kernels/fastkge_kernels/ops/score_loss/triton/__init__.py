"""`score_loss` on Triton kernels: no score is stored, in either pass."""

import torch
from torch import Tensor

from fastkge_kernels.common.operator import Gradients
from fastkge_kernels.ops.score_loss.problem import Problem
from fastkge_kernels.ops.score_loss.triton import backward_pass, forward_pass


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    """The loss, and the softmax's statistics for each query."""
    count = 4 if problem.loss == "softmax" else 0
    statistics = problem.vectors.new_empty(count, problem.vectors.shape[0], dtype=torch.float32)
    return [statistics.new_empty(()), statistics]


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    torch.sum(forward_pass.partial_losses(problem, outputs[1]).view(-1), 0, out=outputs[0])


def backward(problem: Problem, grads: list[Tensor], saved: list[Tensor]) -> Gradients:
    # All gradients lie end to end, so that one launch zeroes them.
    sizes = [0 if weight is None else weight.numel() for weight in problem.weights()]
    parts = zip(problem.weights(), saved[0].new_zeros(sum(sizes)).split(sizes), strict=True)
    gradients = [None if weight is None else part.view(weight.shape) for weight, part in parts]
    backward_pass.backward(problem, saved[0], grads[0], gradients)
    return gradients
