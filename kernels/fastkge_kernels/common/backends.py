"""Which implementation of an operation runs, and at what precision."""

import sys
from collections.abc import Callable, Mapping
from typing import Literal, TypeVar, get_args

import torch

from fastkge_kernels.common import private
from fastkge_kernels.common.checks import check_choice

Backend = Literal["auto", "triton", "cpu", "torch", "reference"]
Precision = Literal["fp32", "bf16", "int16"]
"""What the operands of large products are rounded to. Weights and sums are float32 in all."""

_BACKENDS, _PRECISIONS = get_args(Backend), get_args(Precision)
_Implementation = TypeVar("_Implementation", bound=Callable[..., object])


def resolve_backend(backend: Backend, device: torch.device) -> Backend:
    """`auto` is `cpu` on a CPU, `triton` on NVIDIA sm_80 and later under Linux, and `torch` elsewhere."""
    check_choice("backend", backend, _BACKENDS)
    if backend == "cpu" and device.type != "cpu":
        raise ValueError(f"the cpu backend runs on CPU tensors, not on {device}")
    if backend != "auto":
        return backend
    if torch.compiler.is_exporting():  # an exported graph holds stock operators
        return "reference"
    if device.type == "cpu":
        return "cpu"
    return "triton" if device.type == "cuda" and _runs_triton(device) else "torch"


def dispatch(
    operation: str,
    implementations: Mapping[str, _Implementation],
    backend: Backend,
    device: torch.device,
    precision: Precision = "fp32",
) -> _Implementation:
    """The one place where an operation's code is chosen. A backend that was asked for by name is final."""
    chosen = resolve_backend(backend, device)
    if backend == "auto" and chosen not in implementations:
        chosen = "torch"
    if chosen not in implementations:
        raise ValueError(f"{operation} has no {chosen} backend, only {', '.join(implementations)}")
    check_precision(precision, chosen)
    return implementations[chosen]


def check_precision(precision: Precision, backend: Backend) -> None:
    check_choice("precision", precision, _PRECISIONS)
    if precision == "int16" and backend != "cpu":
        raise ValueError(f"the int16 precision needs the cpu backend, not {backend}")


def product_dtype(precision: Precision) -> torch.dtype:
    """The dtype in which the operands of a product are held. int16 ones are rounded inside the product."""
    return torch.bfloat16 if precision == "bf16" else torch.float32


def fastest_precision(device: torch.device, backend: Backend = "auto") -> Precision:
    """bf16 where the hardware multiplies it, or else int16 where that outruns float32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"
    if device.type != "cpu":
        return "fp32"
    return (
        _CPU_PRECISION if _CPU_PRECISION != "int16" or resolve_backend(backend, device) == "cpu" else "fp32"
    )


def _runs_triton(device: torch.device) -> bool:
    nvidia = torch.version.cuda is not None
    return nvidia and sys.platform == "linux" and torch.cuda.get_device_capability(device) >= (8, 0)


# With AVX-512 and no VNNI, the multiplication and the addition of int16 compete for the same two ports.
_INT16_PAYS = torch.backends.cpu.get_cpu_capability() == "AVX2" or private.cpu_has_vnni()
_CPU_PRECISION: Precision = "bf16" if private.cpu_multiplies_bf16() else "int16" if _INT16_PAYS else "fp32"
