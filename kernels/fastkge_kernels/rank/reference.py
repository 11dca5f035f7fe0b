"""Filtered ranks from the whole score matrix."""

import torch
from torch import Tensor

from fastkge_kernels.backend import Precision
from fastkge_kernels.entity_rows import Entities, rows_between, table_shape
from fastkge_kernels.scoring import reference as scoring
from fastkge_kernels.scoring.types import KnownAnswers, Queries


def all_scores(queries: Queries, entities: Entities, bias: Tensor | None, precision: Precision) -> Tensor:
    """[B, N]. A distance takes [B, N, d] on the way, so it goes a few queries at a time."""
    vectors, metric, normals, margin = queries
    table = rows_between(entities, 0, table_shape(entities)[0], vectors.device)
    batch = len(vectors)
    if metric == "dot" and batch < 16:
        # BLAS multiplies a few rows by other code, in which equal entities may not tie.
        vectors = torch.nn.functional.pad(vectors, (0, 0, 0, 16 - batch))
    dtype = torch.promote_types(vectors.dtype, torch.float32)
    table = table.to(dtype)
    step = max(1, len(vectors) if metric == "dot" else (1 << 26) // table.numel())
    parts = []
    with torch.autocast(vectors.device.type, torch.bfloat16, enabled=precision == "bf16"):
        for start in range(0, max(1, len(vectors)), step):
            some_normals = None if normals is None else normals[start : start + step].to(dtype)
            some = Queries(vectors[start : start + step].to(dtype), metric, some_normals, margin)
            parts.append(scoring.scores(some, table, bias))
    return torch.cat(parts)[:batch]


def rank(
    queries: Queries,
    entities: Entities,
    targets: Tensor,
    query_index: Tensor,
    bias: Tensor | None,
    known: KnownAnswers | None,
    precision: Precision,
) -> Tensor:
    scores = all_scores(queries, entities, bias, precision)[query_index]
    rivals = torch.arange(scores.shape[1], device=scores.device) != targets[:, None]
    if known is not None:
        rivals &= ~scoring.known_mask(known, scores.shape[1])[query_index]
    own = scores.gather(1, targets[:, None])
    better, tied = ((scores > own) & rivals).sum(1), ((scores == own) & rivals).sum(1)
    return torch.where(scores.isnan().any(1), torch.nan, 1 + better + tied.double() / 2)
