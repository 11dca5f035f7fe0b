"""Adam's state and constants, and one update of one weight."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


class Moments(NamedTuple):
    mean: Tensor  # of the weight's shape, as `square` is
    square: Tensor
    steps: Tensor  # a float32 scalar


class Gradient(NamedTuple):
    """The sum of a `dense` gradient and of rows at `ids` [M], which may repeat. Either may lack."""

    dense: Tensor | None = None
    ids: Tensor | None = None
    rows: Sequence[Tensor] = ()  # [M, ...] in all, end to end

    def summed(self, weight: Tensor) -> Tensor:
        """As one tensor like `weight`."""
        total = weight.new_zeros(weight.shape) if self.dense is None else self.dense.to(weight.dtype)
        if self.ids is None:
            return total
        total = total.clone() if total is self.dense else total
        return total.index_add_(0, self.ids, joined(self.rows).to(weight.dtype))


def joined(rows: Sequence[Tensor]) -> Tensor:
    return rows[0] if len(rows) == 1 else torch.cat(list(rows))


class Problem(NamedTuple):
    weight: Tensor
    mean: Tensor
    square: Tensor
    rounded: Tensor | None
    steps: Tensor  # this one included
    rate: Tensor
    dense: Tensor | None
    ids: Tensor | None
    rows: list[Tensor]
    decay: float
    touched_only: bool


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    return []
