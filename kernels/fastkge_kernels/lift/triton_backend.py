"""The `fastkge::lift` operator and its gradient."""

from typing import Any

import torch
from torch import Tensor

from fastkge_kernels.lift.layout import hidden_widths, map_sizes, split_hidden, split_maps
from fastkge_kernels.lift.plan import LiftPlan


def lift(
    rows: Tensor, weights: list[Tensor], plan: LiftPlan, ids: Tensor | None, dtype: torch.dtype
) -> Tensor:
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (rows, *weights))
    lifted: Tensor = _forward(rows, weights, ids, list(plan.channels), list(plan.sides), dtype, training)[0]
    return lifted


def _allocate(
    rows: Tensor,
    weights: list[Tensor],
    ids: Tensor | None,
    channels: list[int],
    sides: list[int],
    dtype: torch.dtype,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The lifted rows, and for the backward pass the hidden activations and the dense maps."""
    plan = LiftPlan(tuple(channels), tuple(sides))
    count = (rows if ids is None else ids).shape[0]
    return (
        rows.new_empty(count, plan.output_width, dtype=torch.float32),
        rows.new_empty(count if training else 0, sum(hidden_widths(plan)), dtype=torch.float32),
        rows.new_empty(sum(map_sizes(plan)), dtype=dtype),
    )


@torch.library.custom_op("fastkge::lift", mutates_args=())
def _forward(
    rows: Tensor,
    weights: list[Tensor],
    ids: Tensor | None,
    channels: list[int],
    sides: list[int],
    dtype: torch.dtype,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    from fastkge_kernels.lift.kernels.dense_maps import spread_filters
    from fastkge_kernels.lift.kernels.forward import fits_one_launch, run_layer, run_two_layers

    plan = LiftPlan(tuple(channels), tuple(sides))
    lifted, hidden, maps = _allocate(rows, weights, ids, channels, sides, dtype, training)
    ids = None if ids is None else ids.contiguous()
    spread_filters([weight.contiguous() for weight in weights], maps, plan)
    if fits_one_launch(plan):
        run_two_layers(rows, ids, split_maps(maps, plan), hidden if training else None, lifted)
    else:
        scratch = hidden if training else hidden.new_empty(len(lifted), hidden.shape[1])
        for dense, out in zip(split_maps(maps, plan), [*split_hidden(scratch, plan), lifted], strict=True):
            run_layer(rows, ids, dense, out)
            rows, ids = out, None
    return lifted, hidden, maps


@torch.library.custom_op("fastkge::lift_backward", mutates_args=())
def _backward(
    grad: Tensor,
    rows: Tensor,
    ids: Tensor | None,
    lifted: Tensor,
    hidden: Tensor,
    maps: Tensor,
    channels: list[int],
    sides: list[int],
) -> list[Tensor]:
    """The float32 gradients of the rows, then of each layer's weights."""
    from fastkge_kernels.lift.kernels.backward import count_splits, run_layer_backward
    from fastkge_kernels.lift.kernels.dense_maps import fold_gradients

    plan = LiftPlan(tuple(channels), tuple(sides))
    ids = None if ids is None else ids.contiguous()
    partials = lifted.new_empty(count_splits(plan, len(lifted), lifted.device), len(maps))
    activations = [rows, *split_hidden(hidden, plan), lifted]
    layers = enumerate(zip(split_maps(maps, plan), split_maps(partials, plan), strict=True))
    for i, (dense, partial) in reversed(list(layers)):
        grad = run_layer_backward(
            activations[i], None if i else ids, dense, activations[i + 1], grad, partial
        )
    weight_grads = [lifted.new_empty(layer.weight_shape) for layer in plan.layers]
    fold_gradients(partials, weight_grads, plan)
    return [grad, *weight_grads]


@_backward.register_fake
def _(
    grad: Tensor,
    rows: Tensor,
    ids: Tensor | None,
    lifted: Tensor,
    hidden: Tensor,
    maps: Tensor,
    channels: list[int],
    sides: list[int],
) -> list[Tensor]:
    layers = LiftPlan(tuple(channels), tuple(sides)).layers
    return [lifted.new_empty(rows.shape), *(lifted.new_empty(layer.weight_shape) for layer in layers)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    rows, _, ids, ctx.channels, ctx.sides, _, _ = inputs
    ctx.save_for_backward(rows, ids, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, *_: None) -> tuple[Any, ...]:
    rows_grad, *weight_grads = _backward(grad, *ctx.saved_tensors, ctx.channels, ctx.sides)
    return rows_grad, weight_grads, None, None, None, None, None


_forward.register_fake(_allocate)
_forward.register_autograd(_differentiate, setup_context=_save)
