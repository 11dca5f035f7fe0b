"""Filtered ranks by one Triton launch for each chunk of targets and each chunk of entities."""

import torch
from torch import Tensor

from fastkge_kernels.backend import Precision
from fastkge_kernels.entity_rows import Entities, row_chunks, rows_at, table_shape
from fastkge_kernels.rank.operands import chunk_rows, flatten, multiplied, unflatten
from fastkge_kernels.scoring.types import KnownAnswers, Queries


def rank(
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
    queries, dtype = multiplied(queries, precision)
    operands = flatten(queries, known)
    targets, query_index = targets.contiguous(), query_index.contiguous()
    bias = None if bias is None else bias.contiguous()

    def run(first: int, rows: Tensor, row_bias: Tensor | None, counting: bool) -> None:
        rows = rows.to(dtype).contiguous()
        _pass(*operands, rows, row_bias, first, counting, count, targets, query_index, target_scores, ranks)

    step = chunk_rows(width)
    for first in range(0, targets.shape[0], step):
        ids = targets[first : first + step].clamp(0, count - 1)
        run(first, rows_at(entities, ids), None if bias is None else bias[ids], counting=False)
    for chunk in row_chunks(entities, bias, step, targets.device):
        run(*chunk, counting=True)
    return ranks


@torch.library.custom_op("fastkge::rank_pass", mutates_args=("target_scores", "ranks"))
def _pass(
    tensors: list[Tensor | None],
    metric: str,
    margin: float,
    rows: Tensor,
    bias: Tensor | None,
    first: int,
    counting: bool,
    entity_count: int,
    targets: Tensor,
    query_index: Tensor,
    target_scores: Tensor,
    ranks: Tensor,
) -> None:
    """Start the ranks of the targets whose `rows` these are, or with `counting` add these entities to all."""
    from fastkge_kernels.rank.kernels.count import run_pass

    queries, known = unflatten(tensors, metric, margin)
    run_pass(
        queries, known, rows, bias, first, counting, entity_count, targets, query_index, target_scores, ranks
    )
