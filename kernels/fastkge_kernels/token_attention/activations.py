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
    return Activations(
        *(
            up_weight.new_empty((slots, rows, n), dtype=dtype)
            for n in (width, 3 * width, width, width, hidden)
        ),
        gelu_slope=up_weight.new_empty((saved, rows, hidden), dtype=dtype),
        norm_input=up_weight.new_empty((2 * saved, rows, width), dtype=torch.float32),
    )
