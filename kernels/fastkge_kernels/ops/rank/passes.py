"""Filtered ranks by one pass of the kernels for each chunk of targets and each chunk of entities."""

from typing import Any

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Precision
from fastkge_kernels.common.operator import Operator
from fastkge_kernels.ops.rank.problem import Problem
from fastkge_kernels.scoring.entity_rows import Entities, firsts, row_chunks, rows_at, table_shape
from fastkge_kernels.scoring.passes import chunk_rows, entities_at_once, operands
from fastkge_kernels.scoring.types import KnownAnswers, Queries

_PASS = Operator(Problem, updates=("target_scores", "ranks"), results=0)


def rank(
    backend: str,
    queries: Queries,
    entities: Entities,
    targets: Tensor,
    query_index: Tensor,
    bias: Tensor | None,
    known: KnownAnswers | None,
    precision: Precision,
) -> Tensor:
    count, width = table_shape(entities)
    ranks = torch.empty(targets.shape, dtype=torch.float64, device=targets.device)
    target_scores = torch.empty_like(ranks, dtype=torch.float32)
    if ranks.numel() == 0 or queries.vectors.shape[0] == 0:
        return ranks.fill_(torch.nan)
    dtype, asked = operands(backend, queries, known, precision)
    state = targets.contiguous(), query_index.contiguous(), target_scores, ranks
    bias = None if bias is None else bias.contiguous()

    def run(first: int, rows: Tensor, row_bias: Tensor | None, counting: bool) -> None:
        fields: list[Any] = [*asked, rows.to(dtype).contiguous(), row_bias, *state]
        fields += queries.metric, float(queries.margin), first, counting, count
        _PASS.run(backend, Problem(*fields))

    step = chunk_rows(backend, width)
    for first in firsts(targets.shape[0], step):
        ids = targets[first : first + step].clamp(0, count - 1)
        run(first, rows_at(entities, ids), None if bias is None else bias[ids], counting=False)
    for chunk in row_chunks(entities, bias, entities_at_once(backend, entities), targets.device):
        run(*chunk, counting=True)
    return ranks
