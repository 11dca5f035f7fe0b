"""The buffers through which the stages of the Triton kernels hand rows to each other."""

from typing import NamedTuple

import torch
from torch import Tensor


class Activations(NamedTuple):
    """Each is [layers, rows, columns] in training. In evaluation all layers share one slot."""

    qkv_input: Tensor
    qkv: Tensor
    out_input: Tensor
    up_input: Tensor
    down_input: Tensor
    # Only the backward pass reads these, so they are empty in evaluation.
    gelu_slope: Tensor
    norm_input: Tensor  # float32 [2 * layers, rows, width]


def empty_activations(rows: int, up_weight: Tensor, dtype: torch.dtype, training: bool) -> Activations:
    layers, hidden, width = up_weight.shape
    slots, saved = (layers, layers) if training else (min(layers, 1), 0)

    def empty(slots: int, columns: int, dtype: torch.dtype = dtype) -> Tensor:
        return up_weight.new_empty((slots, rows, columns), dtype=dtype)

    return Activations(
        qkv_input=empty(slots, width),
        qkv=empty(slots, 3 * width),
        out_input=empty(slots, width),
        up_input=empty(slots, width),
        down_input=empty(slots, hidden),
        gelu_slope=empty(saved, hidden),
        norm_input=empty(2 * saved, width, torch.float32),
    )
