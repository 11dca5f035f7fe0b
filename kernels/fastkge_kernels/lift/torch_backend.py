"""LiftNet as a chain of matrix products: each transposed convolution is a small dense map."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastkge_kernels.lift import reference
from fastkge_kernels.lift.plan import Layer, LiftPlan
from fastkge_kernels.onednn import linear

_CPU_CHUNK = 1 << 19  # output numbers at a time: temporaries stay in cache, and never come as fresh pages


def lift(
    rows: Tensor, weights: list[Tensor], plan: LiftPlan, ids: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if torch.compiler.is_exporting():
        # An exporter would fold the dense maps into constants hundreds of times the filters' size.
        return reference.lift(rows.float(), weights, plan, ids, "fp32")
    with torch.autocast(rows.device.type, enabled=False):
        maps = [_dense_map(weight, layer) for weight, layer in zip(weights, plan.layers, strict=True)]
        picked = rows if ids is None else rows.index_select(0, ids)
        lifted: Tensor = _Chain.apply(dtype, picked.float(), *maps)
    return lifted


def _dense_map(weight: Tensor, layer: Layer) -> Tensor:
    """[out_width, in_width], where `map[(o, Y, X), (i, y, x)] = weight[i, o, Y − y, X − x]` or 0."""
    if layer.out_side == 1:
        return weight.flatten(1).T
    cells = torch.arange(layer.out_side, device=weight.device)
    shifts = (cells[:, None] - cells[: layer.in_side] == cells[: layer.kernel, None, None]).float()
    return torch.einsum("ioab,bXx,aYy->oYXiyx", weight, shifts, shifts).reshape(layer.out_width, -1)


def _chunks(lifted: Tensor) -> list[slice]:
    if not lifted.is_cpu or torch.compiler.is_compiling():
        return [slice(None)]
    step = max(64, _CPU_CHUNK // lifted.shape[1])
    return [slice(start, start + step) for start in range(0, len(lifted), step)]


class _Chain(torch.autograd.Function):
    """`x ← tanh(x @ map.T)` for each map.

    tanh(z) is taken as 2·sigmoid(2z) − 1, because PyTorch's CPU tanh is several times slower.
    """

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, x: Tensor, *maps: Tensor) -> Tensor:
        doubled = [(2 * dense).to(dtype) for dense in maps]
        activations = [x, *(x.new_empty(x.shape[0], dense.shape[0]) for dense in maps)]
        minus_one = x.new_full((), -1)
        for chunk in _chunks(activations[-1]):
            for i, dense in enumerate(doubled):
                y = activations[i + 1][chunk].copy_(linear(activations[i][chunk].to(dtype), dense))
                torch.add(minus_one, y.sigmoid_(), alpha=2, out=y)
        ctx.dtype = dtype
        ctx.save_for_backward(*maps, *activations)
        return activations[-1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, dtype = ctx.saved_tensors, ctx.dtype
        maps, activations = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        transposed = [dense.T.to(dtype).contiguous() for dense in maps]
        map_grads = [grad.new_zeros(dense.shape) for dense in transposed]
        x_grad = torch.empty_like(activations[0])
        with torch.autocast(grad.device.type, enabled=False):
            for chunk in _chunks(grad):
                y_grad = grad[chunk]
                for i in reversed(range(len(maps))):
                    z_grad = torch.ops.aten.tanh_backward(y_grad, activations[i + 1][chunk]).to(dtype)
                    map_grads[i] += linear(activations[i][chunk].to(dtype).T, z_grad.T)
                    y_grad = linear(z_grad, transposed[i]).float()
                x_grad[chunk] = y_grad
        return None, x_grad, *(total.T for total in map_grads)
