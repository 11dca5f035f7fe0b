"""LiftNet as a chain of products on tensor cores: each transposed convolution is a small dense map."""

import torch
from torch import Tensor

from fastkge_kernels.common.backends import product_dtype
from fastkge_kernels.common.operator import Gradients
from fastkge_kernels.ops.lift.problem import Problem
from fastkge_kernels.ops.lift.triton.backward_pass import count_splits, run_layer_backward
from fastkge_kernels.ops.lift.triton.dense_maps import fold_gradients, spread_filters
from fastkge_kernels.ops.lift.triton.forward_pass import fits_one_launch, run_layer, run_two_layers
from fastkge_kernels.ops.lift.triton.layout import hidden_widths, map_sizes, split_hidden, split_maps


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    """The lifted rows, the hidden activations and the dense maps."""
    rows, plan, count = problem.rows, problem.plan(), problem.row_count()
    return [
        rows.new_empty(count, plan.output_width, dtype=torch.float32),
        rows.new_empty(count if saving else 0, sum(hidden_widths(plan)), dtype=torch.float32),
        rows.new_empty(sum(map_sizes(plan)), dtype=product_dtype(problem.precision)),
    ]


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    (lifted, hidden, maps), rows, plan = outputs, problem.rows, problem.plan()
    ids = None if problem.ids is None else problem.ids.contiguous()
    spread_filters([weight.float().contiguous() for weight in problem.weights], maps, plan)
    if fits_one_launch(plan):
        run_two_layers(rows, ids, split_maps(maps, plan), hidden if saving else None, lifted)
        return
    scratch = hidden if saving else hidden.new_empty(len(lifted), hidden.shape[1])
    for dense, out in zip(split_maps(maps, plan), [*split_hidden(scratch, plan), lifted], strict=True):
        run_layer(rows, ids, dense, out)
        rows, ids = out, None


def backward(problem: Problem, grads: list[Tensor], saved: list[Tensor]) -> Gradients:
    (lifted, hidden, maps), (grad,), plan = saved, grads, problem.plan()
    ids = None if problem.ids is None else problem.ids.contiguous()
    partials = lifted.new_empty(count_splits(plan, len(lifted), lifted.device), len(maps))
    activations = [problem.rows, *split_hidden(hidden, plan), lifted]
    layers = enumerate(zip(split_maps(maps, plan), split_maps(partials, plan), strict=True))
    for i, (dense, partial) in reversed(list(layers)):
        grad = run_layer_backward(
            activations[i], None if i else ids, dense, activations[i + 1], grad, partial
        )
    weight_grads = [lifted.new_empty(layer.weight_shape) for layer in plan.layers]
    fold_gradients(partials, weight_grads, plan)
    return [grad, *weight_grads]
