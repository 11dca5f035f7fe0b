"""One call of `lift`."""

from functools import cache
from typing import NamedTuple

from torch import Tensor

from fastkge_kernels.common.backends import Precision
from fastkge_kernels.ops.lift.plan import LiftPlan


class Problem(NamedTuple):
    rows: Tensor
    weights: list[Tensor]
    ids: Tensor | None
    channels: list[int]
    sides: list[int]
    precision: Precision

    def plan(self) -> LiftPlan:
        return _plan(tuple(map(int, self.channels)), tuple(map(int, self.sides)))

    def row_count(self) -> int:
        return (self.rows if self.ids is None else self.ids).shape[0]


_plan = cache(LiftPlan)
