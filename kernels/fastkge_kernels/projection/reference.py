"""The projection in stock PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkge_kernels.backend import Precision
from fastkge_kernels.batch_norm import BatchNorm
from fastkge_kernels.dropout import DropoutMask


def projection(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    norm: BatchNorm,
    training: bool,
    dropout: DropoutMask | None,
    precision: Precision,
) -> Tensor:
    with torch.autocast(features.device.type, torch.bfloat16, enabled=precision == "bf16"):
        hidden = F.linear(features if precision == "bf16" else features.to(weight.dtype), weight, bias)
    return activate(hidden.to(weight.dtype), norm, training, dropout)


def activate(hidden: Tensor, norm: BatchNorm, training: bool, dropout: DropoutMask | None) -> Tensor:
    """Dropout, batch norm and ReLU."""
    return F.relu(norm.apply(hidden if dropout is None else dropout.apply(hidden), training))
