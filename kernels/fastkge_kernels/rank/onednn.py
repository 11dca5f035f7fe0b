"""float32 matrix products on a CPU through oneDNN.

PyTorch sends them to MKL, which leaves AVX-512 unused on AMD processors and runs at half oneDNN's rate.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MIN_ROWS = 16  # oneDNN repacks `weight` on every call, which fewer rows do not repay


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for matrices of any dtype on any device. Not differentiable."""
    suits = not torch.compiler.is_compiling() and x.is_cpu and x.dtype == torch.float32
    if not (suits and len(x) >= _MIN_ROWS and weight.numel() and torch.backends.mkldnn.is_available()):
        return torch.nn.functional.linear(x, weight, bias)
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


class ProductsByLinear(TorchFunctionMode):
    """Inside, `a @ b` and `torch.addmm(row, a, b)` on matrices run as `linear`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (Tensor.matmul, torch.addmm) and not kwargs:
            *bias, a, b = args
            if a.ndim == b.ndim == 2 and all(row.shape == b.shape[1:] for row in bias):
                return linear(a, b.T, *bias)
        return func(*args, **(kwargs or {}))
