"""Scores and known answers, as their formulas read."""

import torch
from torch import Tensor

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
