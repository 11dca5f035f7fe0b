"""The Triton kernels as differentiable operators."""

from typing import Any

import torch
from torch import Tensor

from fastkge_kernels.score_loss.problem import SCHEMA, TENSORS, WEIGHTS, Problem


def score_loss(problem: Problem) -> Tensor:
    loss: Tensor = _forward(*problem)[0]
    return loss


@torch.library.custom_op("fastkge::score_loss", mutates_args=(), schema=f"({SCHEMA}) -> (Tensor, Tensor)")
def _forward(*fields: Any) -> tuple[Tensor, Tensor]:
    """The loss, and the softmax's statistics for each query."""
    from fastkge_kernels.score_loss.kernels.forward_kernels import forward

    problem = Problem(*fields)
    statistics = _new_statistics(problem)
    return forward(problem, statistics), statistics


@_forward.register_fake
def _(*fields: Any) -> tuple[Tensor, Tensor]:
    statistics = _new_statistics(Problem(*fields))
    return statistics.new_empty(()), statistics


def _new_statistics(problem: Problem) -> Tensor:
    count = 4 if problem.loss == "softmax" else 0
    return problem.vectors.new_empty(count, problem.vectors.shape[0], dtype=torch.float32)


@torch.library.custom_op(
    "fastkge::score_loss_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor statistics, {SCHEMA}) -> Tensor",
)
def _backward(grad: Tensor, statistics: Tensor, *fields: Any) -> Tensor:
    """All gradients end to end, so that one launch zeroes them."""
    from fastkge_kernels.score_loss.kernels.backward_kernels import backward

    problem = Problem(*fields)
    flat = statistics.new_zeros(sum(_sizes(problem)))
    backward(problem, statistics, grad, _split(flat, problem))
    return flat


@_backward.register_fake
def _(grad: Tensor, statistics: Tensor, *fields: Any) -> Tensor:
    return statistics.new_empty(sum(_sizes(Problem(*fields))))


def _sizes(problem: Problem) -> list[int]:
    return [0 if weight is None else weight.numel() for weight in problem.weights()]


def _split(flat: Tensor, problem: Problem) -> list[Tensor | None]:
    parts = zip(problem.weights(), flat.split(_sizes(problem)), strict=True)
    return [None if weight is None else part.view(weight.shape) for weight, part in parts]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *inputs[:TENSORS])
    ctx.settings = inputs[TENSORS:]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    statistics, *tensors = ctx.saved_tensors
    problem = Problem(*tensors, *ctx.settings)
    return *_split(_backward(grad, statistics, *problem), problem), *[None] * (len(problem) - WEIGHTS)


_forward.register_autograd(_differentiate, setup_context=_save)
