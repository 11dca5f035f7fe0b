"""The best entities by one pass of the kernels for each chunk of entities."""

from typing import Any

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Precision
from fastkge_kernels.common.operator import Operator
from fastkge_kernels.ops.top_k.problem import Problem
from fastkge_kernels.scoring.entity_rows import Entities, row_chunks, table_shape
from fastkge_kernels.scoring.passes import entities_at_once, operands
from fastkge_kernels.scoring.types import KnownAnswers, Queries

_PASS = Operator(Problem, results=2)


def top_k(
    backend: str,
    queries: Queries,
    entities: Entities,
    k: int,
    bias: Tensor | None,
    known: KnownAnswers | None,
    precision: Precision,
) -> tuple[Tensor, Tensor]:
    vectors, count = queries.vectors, table_shape(entities)[0]
    if vectors.shape[0] == 0:
        return vectors.new_empty(0, k, dtype=torch.float32), vectors.new_empty(0, k, dtype=torch.int64)
    dtype, asked = operands(backend, queries, known, precision)
    bias = None if bias is None else bias.contiguous()
    # No chunk has fewer than k rows but the last, so k keys are kept from the first on.
    step = max(entities_at_once(backend, entities), k)
    best: Any = None
    for first, rows, row_bias in row_chunks(entities, bias, step, vectors.device):
        fields: list[Any] = [*asked, rows.to(dtype).contiguous(), row_bias, best]
        fields += queries.metric, float(queries.margin), first, k, first + step >= count
        scores, best = _PASS.run(backend, Problem(*fields))
    return scores, best
