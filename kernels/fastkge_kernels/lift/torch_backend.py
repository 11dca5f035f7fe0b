"""LiftNet as a chain of matrix products: each transposed convolution is a small dense map."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastkge_kernels.lift import reference
from fastkge_kernels.lift.plan import Layer, LiftPlan
from fastkge_kernels.rank.onednn import linear


def lift(
    rows: Tensor, weights: list[Tensor], plan: LiftPlan, ids: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if torch.compiler.is_exporting():
        # An exporter would fold the dense maps into constants hundreds of times the filters' size.
        return reference.lift(rows.float(), weights, plan, ids, "fp32")
    with torch.autocast(rows.device.type, enabled=False):
        maps = [_dense_map(weight, layer) for weight, layer in zip(weights, plan.layers, strict=True)]
        picked = rows if ids is None else rows.index_select(0, ids)
        lifted: Tensor = _Chain.apply(dtype, picked.float(), *maps)  # type: ignore[no-untyped-call]
    return lifted


def _dense_map(weight: Tensor, layer: Layer) -> Tensor:
    """[out_width, in_width], where `map[(o, Y, X), (i, y, x)] = weight[i, o, Y − y, X − x]` or 0."""
    if layer.out_side == 1:
        return weight.flatten(1).T
    cells = torch.arange(layer.out_side, device=weight.device)
    shifts = (cells[:, None] - cells[: layer.in_side] == cells[: layer.kernel, None, None]).float()
    return torch.einsum("ioab,bXx,aYy->oYXiyx", weight, shifts, shifts).reshape(layer.out_width, -1)


def _tanh_of_half(doubled: Tensor) -> Tensor:
    """`tanh(x) = 2·sigmoid(2x) − 1`, in place. PyTorch's CPU tanh is several times slower than its sigmoid."""
    return torch.add(doubled.new_full((), -1), doubled.sigmoid_(), alpha=2, out=doubled)


class _Chain(torch.autograd.Function):
    """`x ← tanh(x @ map.T)` for each map, with no more passes over the wide activations than it needs."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, x: Tensor, *maps: Tensor) -> Tensor:
        activations = [x]
        for dense in maps:
            x = _tanh_of_half(linear(x.to(dtype), (2 * dense).to(dtype)).float())
            activations.append(x)
        ctx.dtype = dtype
        ctx.save_for_backward(*maps, *activations)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, dtype = ctx.saved_tensors, ctx.dtype
        maps, activations = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        map_grads: list[Tensor] = []
        with torch.autocast(grad.device.type, enabled=False):
            for dense, (x, y) in reversed(list(zip(maps, pairwise(activations), strict=True))):
                before_tanh = torch.ops.aten.tanh_backward(grad, y).to(dtype)
                map_grads.append(linear(x.to(dtype).T, before_tanh.T).T.float())
                grad = linear(before_tanh, dense.to(dtype).T).float()
        return None, grad, *reversed(map_grads)
