"""One call of `combine`."""

from typing import Literal, NamedTuple

from torch import Tensor

Form = Literal["product", "complex", "sum", "hyperplane"]

SMOOTHING = 1e-12  # under the root of a complex modulus, which has no gradient at 0


class Problem(NamedTuple):
    entity: Tensor
    relation: Tensor
    answer: Tensor | None
    keep: Tensor | None
    keep_scale: float
    form: Form
    penalised: bool
