"""A batch norm's tensors, for the operations that fuse one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkge_kernels.common.checks import check_tensor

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


def check_norm(name: str, norm: BatchNorm, channels: int, device: torch.device) -> None:
    for tensor in norm:
        check_tensor(name, tensor, (channels,), device)
