"""Drawing dropout masks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastkge_kernels.common.backends import dispatch
from fastkge_kernels.common.dropout import DropoutMask
from fastkge_kernels.common.operator import Operator
from fastkge_kernels.ops.dropout.problem import LEVELS, Problem

_Wanted = list[tuple[list[int], int]]  # each mask's shape and dropped levels
_OPERATOR = Operator(Problem)


def _words(count: int, device: torch.device) -> Tensor:
    return torch.randint(-(1 << 63), (1 << 63) - 1, (count,), device=device)


def _hashed(wanted: _Wanted, device: torch.device) -> list[Tensor]:
    """torch's CPU generator is serial, so it gives each mask only a seed."""
    seeds = _words(len(wanted), device)
    return [_OPERATOR.run("cpu", Problem(seeds[index], *each)) for index, each in enumerate(wanted)]


def _drawn(wanted: _Wanted, device: torch.device) -> list[Tensor]:
    """All masks come from one draw, and each 64-bit number decides four elements."""
    sizes = [math.prod(shape) for shape, _ in wanted]
    noise = _words((sum(sizes) + 3) // 4, device).view(torch.int16)[: sum(sizes)].split(sizes)
    return [
        levels.view(shape) >= low - LEVELS // 2 for levels, (shape, low) in zip(noise, wanted, strict=True)
    ]


_BACKENDS = {"cpu": _hashed, "torch": _drawn}


def draw_dropout_masks(
    requests: Sequence[tuple[Sequence[int], float]], device: torch.device
) -> list[DropoutMask | None]:
    """One mask for each (shape, drop rate), or None where the rate is 0, from torch's generator.

    They depend on the device and never on a backend. Rates are rounded to multiples of 2⁻¹⁶.
    """
    for _, rate in requests:
        if not 0 <= rate < 1:
            raise ValueError(f"a dropout rate must be at least 0 and below 1, not {rate}")
    wanted = [(list(shape), min(round(rate * LEVELS), LEVELS - 1)) for shape, rate in requests if rate]
    device = torch.device(device)
    keeps = dispatch("draw_dropout_masks", _BACKENDS, "auto", device)(wanted, device) if wanted else []
    masks = iter(
        [DropoutMask(keep, LEVELS / (LEVELS - low)) for keep, (_, low) in zip(keeps, wanted, strict=True)]
    )
    return [next(masks) if rate else None for _, rate in requests]
