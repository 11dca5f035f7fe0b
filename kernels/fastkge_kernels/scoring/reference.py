"""Scores and known answers, as their formulas read."""

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Precision
from fastkge_kernels.scoring.entity_rows import Entities, rows_between, table_shape
from fastkge_kernels.scoring.types import KnownAnswers, Queries


def scores(queries: Queries, entities: Tensor, bias: Tensor | None = None) -> Tensor:
    """[B, N] scores of `entities` [N, d] with `bias` [N], or of each query's own: [B, N, d] with [B, N]."""
    vectors, metric, normals, margin = queries
    if metric == "dot":
        similarity = (vectors[:, None] @ entities.mT)[:, 0]
    else:
        if normals is not None:
            entities = entities - (normals[:, None] * entities).sum(-1, keepdim=True) * normals[:, None]
        difference = vectors[:, None] - entities
        similarity = -(difference.square() if metric == "l2" else difference.abs()).sum(-1)
    similarity = similarity.to(torch.promote_types(similarity.dtype, torch.float32))
    return margin + (similarity if bias is None else similarity + bias)


def known_mask(known: KnownAnswers, num_entities: int) -> Tensor:
    """[B, N] bool: is the entity a known answer of the query?"""
    mask = torch.zeros(len(known.starts), num_entities, dtype=torch.bool, device=known.starts.device)
    for query, (start, end) in enumerate(zip(known.starts.tolist(), known.ends.tolist(), strict=True)):
        mask[query, known.entities[start:end]] = True
    return mask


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
            parts.append(scores(some, table, bias))
    return torch.cat(parts)[:batch]
