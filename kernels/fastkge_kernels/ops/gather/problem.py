"""One call of `gather`."""

from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    table: Tensor
    ids: Tensor
