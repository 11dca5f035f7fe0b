"""One call of `token_attention`."""

from typing import NamedTuple

from torch import Tensor

from fastkge_kernels.common.backends import Precision


class Problem(NamedTuple):
    entity: Tensor
    relation: Tensor
    weights: list[Tensor]  # the fields of `AttentionWeights`
    keep: Tensor | None
    keep_scale: float
    tokens: int
    heads: int
    precision: Precision
