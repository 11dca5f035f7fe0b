"""One dropout mask that a CPU kernel draws."""

from typing import NamedTuple

from torch import Tensor

LEVELS = 1 << 16
"""Each element draws one of these, and is kept unless it is among the lowest."""


class Problem(NamedTuple):
    seed: Tensor  # an int64 scalar
    shape: list[int]
    dropped_levels: int
