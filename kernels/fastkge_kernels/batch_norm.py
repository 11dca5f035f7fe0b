"""A batch norm's tensors, and the handling of inputs that the operations which fuse one share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkge_kernels.dropout import DropoutMask

EPS = 1e-5
MOMENTUM = 0.1


class BatchNorm(NamedTuple):
    """Four tensors of shape [channels]. Training updates the last two in place, as `F.batch_norm` does."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def apply(self, x: Tensor, training: bool) -> Tensor:
        """Normalise `x` [B, channels, ...] in stock PyTorch; a half-precision `x` keeps its dtype."""
        # On a CPU, the backward pass of `F.batch_norm` ignores the strides of these.
        with contiguous_norm(self) as (weight, bias, mean, variance):
            return F.batch_norm(x, mean, variance, weight, bias, training, MOMENTUM, EPS)

    def select(self, channels: slice) -> "BatchNorm":
        """A view of some of the channels."""
        return BatchNorm(*[tensor[channels] for tensor in self])

    @torch.no_grad()
    def track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        """Move the running statistics towards the mean and biased variance of `count` values a channel."""
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), MOMENTUM)
        self.running_var.lerp_((variance * (count / (count - 1))).to(self.running_var.dtype), MOMENTUM)


@contextmanager
def contiguous_norm(norm: BatchNorm) -> Iterator[BatchNorm]:
    """`norm` with unit strides; updates of its running statistics reach the original."""
    dense = BatchNorm(*(tensor.contiguous() for tensor in norm))
    yield dense
    for running, updated in zip(norm[2:], dense[2:], strict=True):
        if not running.is_contiguous():
            running.copy_(updated)


def unpack_dropout(dropout: DropoutMask | None) -> tuple[Tensor | None, float]:
    """A contiguous mask and its scale, as a kernel takes them."""
    return (None, 1.0) if dropout is None else (dropout.keep.contiguous(), dropout.scale)


def check_inputs(
    device: torch.device, **expected: tuple[Tensor | BatchNorm | DropoutMask | None, tuple[int, ...]]
) -> None:
    """Raise unless each named tensor, batch norm or dropout mask has its shape, kind of dtype and device."""
    for name, (value, shape) in expected.items():
        if value is None:
            continue
        is_mask = isinstance(value, DropoutMask)
        tensors = [value.keep] if isinstance(value, DropoutMask) else value
        for tensor in [tensors] if isinstance(tensors, Tensor) else tensors:
            if tensor.shape != shape:
                raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
            if not (tensor.dtype == torch.bool if is_mask else tensor.is_floating_point()):
                raise ValueError(
                    f"{name} must be {'bool' if is_mask else 'floating-point'}, not {tensor.dtype}"
                )
            if tensor.device != device:
                raise ValueError(f"{name} must be on {device}, not {tensor.device}")
