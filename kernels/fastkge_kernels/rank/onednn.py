"""float32 matrix products on a CPU through oneDNN.

PyTorch sends them to MKL, which leaves AVX-512 unused on AMD processors and runs at half oneDNN's rate.
MKL's sums for a few rows also depend on each row's address, so equal rows would not score alike.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastkge_kernels.scoring import l1_distance


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for matrices of any dtype on any device. Not differentiable."""
    suits = not torch.compiler.is_compiling() and x.is_cpu and x.dtype == torch.float32
    if not (suits and x.numel() and weight.numel() and torch.backends.mkldnn.is_available()):
        return torch.nn.functional.linear(x, weight, bias)
    if len(x) == 1 < len(weight) and bias is None and weight.is_contiguous():
        return linear(weight, x).T  # oneDNN repacks its second operand on every call
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


class ProductsByLinear(TorchFunctionMode):
    """Inside, `a @ b` and `torch.addmm(row, a, b)` run as `linear`, as do an L1 distance's projections."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (Tensor.matmul, torch.addmm) and not kwargs:
            *bias, a, b = args
            if a.ndim >= b.ndim == 2 and all(row.shape == b.shape[1:] for row in bias):
                return linear(a.flatten(0, -2), b.T, *bias).unflatten(0, a.shape[:-1])
        if func is torch.ops.fastkge.l1_distances.default and args[1] is not None:
            vectors, normals, entities = args
            with self, torch.autocast(vectors.device.type, enabled=False):
                return l1_distance.distances(vectors, normals, entities, None)
        return func(*args, **(kwargs or {}))
