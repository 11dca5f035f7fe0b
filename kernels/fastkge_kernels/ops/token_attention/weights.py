"""The parameters of `token_attention`."""

from typing import NamedTuple

import torch
from torch import Tensor

NORM_EPSILON = 1e-5


class AttentionWeights(NamedTuple):
    """Layers are stacked on axis 0. Matrices are [outputs, inputs], as in `nn.Linear`."""

    token_norm_weight: Tensor  # [2, width]: entity tokens, relation tokens
    token_norm_bias: Tensor  # [2, width]
    norm_weight: Tensor  # [layers, 2, width]: before attention, before the feed-forward
    norm_bias: Tensor  # [layers, 2, width]
    qkv_weight: Tensor  # [layers, 3 * width, width]
    qkv_bias: Tensor  # [layers, 3 * width]
    out_weight: Tensor  # [layers, width, width]
    out_bias: Tensor  # [layers, width]
    up_weight: Tensor  # [layers, hidden, width]
    up_bias: Tensor  # [layers, hidden]
    down_weight: Tensor  # [layers, width, hidden]
    down_bias: Tensor  # [layers, width]


def weight_shapes(width: int, hidden: int, layers: int) -> list[tuple[int, ...]]:
    """The shape of each field of `AttentionWeights`."""
    return [
        (2, width),
        (2, width),
        (layers, 2, width),
        (layers, 2, width),
        *linear_shapes(width, hidden, layers),
    ]


def linear_shapes(width: int, hidden: int, layers: int) -> list[tuple[int, ...]]:
    """The shapes of the fields from `qkv_weight` on: each matrix, then its bias."""
    shapes: list[tuple[int, ...]] = []
    for outputs, inputs in [(3 * width, width), (width, width), (hidden, width), (width, hidden)]:
        shapes += [(layers, outputs, inputs), (layers, outputs)]
    return shapes


def init_attention_weights(width: int, hidden: int, layers: int) -> AttentionWeights:
    """Identity norms, zero biases, and matrices drawn as `nn.TransformerEncoderLayer` draws them.

    `width` is that of one token, and `hidden` that of the feed-forward.
    """
    if width < 1 or hidden < 1 or layers < 0:
        raise ValueError(
            f"width and hidden must be at least 1 and layers at least 0, not {width}, {hidden} and {layers}"
        )
    weights = AttentionWeights(*map(torch.zeros, weight_shapes(width, hidden, layers)))
    weights.token_norm_weight.fill_(1)
    weights.norm_weight.fill_(1)
    for matrix in weights.qkv_weight:
        torch.nn.init.xavier_uniform_(matrix)
    for matrices in (weights.out_weight, weights.up_weight, weights.down_weight):
        bound = matrices.shape[2] ** -0.5
        matrices.uniform_(-bound, bound)
    return weights
