"""One pass of `rank`'s kernels."""

from typing import NamedTuple

from torch import Tensor

from fastkge_kernels.common.checks import check_range
from fastkge_kernels.scoring.types import Metric


class Problem(NamedTuple):
    """Start the ranks of the targets whose `rows` these are, or with `counting` add these entities to all."""

    vectors: Tensor
    normals: Tensor | None
    starts: Tensor | None
    ends: Tensor | None
    answers: Tensor | None
    rows: Tensor
    bias: Tensor | None
    targets: Tensor
    query_index: Tensor
    target_scores: Tensor
    ranks: Tensor
    metric: Metric
    margin: float
    first: int  # the target or the entity of the first row
    counting: bool
    entity_count: int


def check_targets(targets: Tensor, query_index: Tensor, entity_count: int, query_count: int) -> None:
    """This reads values back, which the Triton backend never does."""
    check_range("targets", targets, entity_count, ValueError)
    check_range("query_index", query_index, query_count, ValueError)
    if (query_index[1:] < query_index[:-1]).any():
        raise ValueError(f"query_index must be ascending, from 0 to {query_count - 1}")
