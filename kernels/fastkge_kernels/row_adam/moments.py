"""Adam's state and constants, which the dense and the row-wise update share."""

from typing import NamedTuple

from torch import Tensor

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


class Moments(NamedTuple):
    mean: Tensor  # of the weight's shape, as `square` is
    square: Tensor
    steps: Tensor  # a float32 scalar
