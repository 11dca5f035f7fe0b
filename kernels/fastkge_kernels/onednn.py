"""float32 matrix products on a CPU through oneDNN.

PyTorch sends them to MKL, which leaves AVX-512 unused on AMD processors and runs at half oneDNN's rate.
MKL's sums for a few rows also depend on each row's address, so equal rows would not score alike.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for matrices of any dtype on any device."""
    suits = not torch.compiler.is_compiling() and x.is_cpu and x.dtype == torch.float32
    if not (suits and x.numel() and weight.numel() and torch.backends.mkldnn.is_available()):
        return F.linear(x, weight, bias)
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, weight, bias)):
        product: Tensor = _Linear.apply(x, weight, bias)
        return product
    if len(x) == 1 < len(weight) and weight.is_contiguous():
        product = _product(weight, x, None).T  # oneDNN repacks its second operand on every call
        return product.clone() if bias is None else product + bias
    return _product(x, weight, bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.detach().contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x.detach(), weight.detach(), bias, "none", [], "")
    return product


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (x, weight), wanted = grads, ctx.saved_tensors, ctx.needs_input_grad
        with torch.autocast("cpu", enabled=False):
            return (
                linear(grad, weight.T) if wanted[0] else None,
                linear(grad.T.contiguous(), x.T) if wanted[1] else None,
                grad.sum(0) if wanted[2] else None,
            )
