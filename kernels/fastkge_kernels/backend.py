"""Which implementation of an operation runs, and at what precision."""

import sys
from typing import Literal, get_args

import torch

Backend = Literal["auto", "triton", "torch", "reference"]
Precision = Literal["fp32", "bf16"]
"""The precision of matrix products. Sums, weights and gradients are float32 in both."""


def resolve_backend(backend: Backend, device: torch.device) -> Backend:
    """Turn `auto` into `triton` on NVIDIA sm_80 and later under Linux, and into `torch` elsewhere."""
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {', '.join(get_args(Backend))}, not {backend!r}")
    if backend != "auto":
        return backend
    return "triton" if device.type == "cuda" and _runs_triton(device) else "torch"


def product_dtype(precision: Precision) -> torch.dtype:
    """The dtype that the operands of a matrix product are rounded to."""
    if precision not in get_args(Precision):
        raise ValueError(f"precision must be fp32 or bf16, not {precision!r}")
    return torch.bfloat16 if precision == "bf16" else torch.float32


def fastest_precision(device: torch.device) -> Precision:
    """bf16 where the hardware multiplies it natively; emulated bf16 is slower than float32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def _runs_triton(device: torch.device) -> bool:
    nvidia = torch.version.cuda is not None
    return nvidia and sys.platform == "linux" and torch.cuda.get_device_capability(device) >= (8, 0)
