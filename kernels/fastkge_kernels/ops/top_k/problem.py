"""One pass of `top_k`'s kernels.

A *key* is an int64 that orders as (score, −id): the score's bits above, the id's complement below.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastkge_kernels.scoring.types import Metric


class Problem(NamedTuple):
    """Find the k greatest keys among `best` and those of `rows`, the entities from `first` on."""

    vectors: Tensor
    normals: Tensor | None
    starts: Tensor | None
    ends: Tensor | None
    answers: Tensor | None
    rows: Tensor
    bias: Tensor | None
    best: Tensor | None  # [B, k], greatest first
    metric: Metric
    margin: float
    first: int
    k: int
    last: bool


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    """The scores, which only the last pass gives, and then its ids or another pass's keys."""
    shape, rows = (problem.vectors.shape[0], problem.k), problem.rows
    scores = rows.new_empty(shape if problem.last else (0,), dtype=torch.float32)
    return [scores, rows.new_empty(shape, dtype=torch.int64)]
