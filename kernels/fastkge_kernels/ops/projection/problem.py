"""One call of `projection`."""

from typing import NamedTuple

from torch import Tensor

from fastkge_kernels.common.backends import Precision
from fastkge_kernels.common.batch_norm import BatchNorm


class Problem(NamedTuple):
    features: Tensor
    weight: Tensor
    bias: Tensor
    gamma: Tensor
    beta: Tensor
    running_mean: Tensor
    running_var: Tensor
    keep: Tensor | None
    keep_scale: float
    training: bool
    precision: Precision

    def norm(self) -> BatchNorm:
        return BatchNorm(self.gamma, self.beta, self.running_mean, self.running_var)
