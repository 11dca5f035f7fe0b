"""The reference, with its float32 products on a CPU sent to oneDNN. Its bf16 products already go there."""

import torch
from torch import Tensor

from fastkge_kernels.backend import Precision
from fastkge_kernels.batch_norm import BatchNorm
from fastkge_kernels.dropout import DropoutMask
from fastkge_kernels.onednn import linear
from fastkge_kernels.projection import reference


def projection(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    norm: BatchNorm,
    training: bool,
    dropout: DropoutMask | None,
    precision: Precision,
) -> Tensor:
    if precision == "bf16" or not features.is_cpu or torch.compiler.is_compiling():
        return reference.projection(features, weight, bias, norm, training, dropout, precision)
    with torch.autocast("cpu", enabled=False):
        hidden = linear(features.float(), weight.float()) + bias
    return reference.activate(hidden.to(weight.dtype), norm, training, dropout)
