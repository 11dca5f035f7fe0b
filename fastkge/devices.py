"""Choosing a device, and explaining when its memory runs out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from fastkge.errors import UserError
from fastkge.team import Team
from fastkge_kernels import Backend, Precision, resolve_backend
from fastkge_kernels.common.backends import check_precision


def resolve_device(
    name: str, backend: Backend, precision: Precision | Literal["auto"] = "auto"
) -> torch.device:
    """`auto` is CUDA where there is one, and otherwise the CPU. Under torchrun, a process has its own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and Team.launched().size > 1:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"device={name!r} cannot be used (try auto, cpu, cuda or cuda:N): {reason}") from None
    try:
        chosen = resolve_backend(backend, device)
        check_precision("fp32" if precision == "auto" else precision, chosen)
    except ValueError as error:
        raise UserError(str(error)) from None
    if chosen == "triton":
        try:
            from fastkge_kernels.common.triton.launch import on_device

            on_device(device)
        except (ImportError, RuntimeError) as error:
            raise UserError(f"backend=triton cannot be used: {error}") from None
    return device


@contextmanager
def out_of_memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU allocator raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise UserError(f"out of memory: {advice}") from error
        raise
