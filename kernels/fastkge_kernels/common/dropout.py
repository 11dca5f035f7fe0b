"""Dropout masks as tensors, so that every backend gives the same numbers for the same seed."""

from typing import NamedTuple

import torch
from torch import Tensor


class DropoutMask(NamedTuple):
    """Dropout is `x * keep * scale`."""

    keep: Tensor  # bool
    scale: float

    def apply(self, x: Tensor) -> Tensor:
        # Bytes convert to floats several times faster than bools, and one factor makes one pass each way.
        factors = self.keep.view(torch.uint8).to(torch.promote_types(x.dtype, torch.float32))
        return (x * factors.mul_(self.scale)).to(x.dtype)


def unpack_dropout(dropout: DropoutMask | None) -> tuple[Tensor | None, float]:
    """A contiguous mask and its scale, as a problem holds them."""
    return (None, 1.0) if dropout is None else (dropout.keep.contiguous(), float(dropout.scale))


def dropped(x: Tensor, keep: Tensor | None, scale: float) -> Tensor:
    return x if keep is None else DropoutMask(keep, scale).apply(x)
