"""Dropout masks as tensors, so that every backend gives the same numbers for the same seed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_LEVELS = 1 << 16


class DropoutMask(NamedTuple):
    """Dropout is `x * keep * scale`."""

    keep: Tensor  # bool
    scale: float

    def apply(self, x: Tensor) -> Tensor:
        # Bytes convert to floats several times faster than bools, and one factor makes one pass each way.
        factors = self.keep.view(torch.uint8).to(torch.promote_types(x.dtype, torch.float32))
        return (x * factors.mul_(self.scale)).to(x.dtype)


def draw_dropout_masks(
    requests: Sequence[tuple[Sequence[int], float]], device: torch.device
) -> list[DropoutMask | None]:
    """One mask for each (shape, drop rate), or None where the rate is 0, from torch's generator.

    All masks come from one draw, and each 64-bit number decides four elements: a quarter of the
    generator's work. Rates are therefore rounded to multiples of 2⁻¹⁶.
    """
    sizes = [math.prod(shape) if rate else 0 for shape, rate in requests]
    words = torch.randint(-(1 << 63), (1 << 63) - 1, ((sum(sizes) + 3) // 4,), device=device)
    noise = words.view(torch.int16)[: sum(sizes)].split(sizes)
    masks: list[DropoutMask | None] = []
    for (shape, rate), levels in zip(requests, noise, strict=True):
        if not 0 <= rate < 1:
            raise ValueError(f"a dropout rate must be at least 0 and below 1, not {rate}")
        dropped = min(round(rate * _LEVELS), _LEVELS - 1)
        scale = _LEVELS / (_LEVELS - dropped)
        masks.append(DropoutMask(levels.view(*shape) >= dropped - _LEVELS // 2, scale) if rate else None)
    return masks
