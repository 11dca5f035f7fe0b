"""The best entities, by a stable sort of the whole score matrix."""

import torch
from torch import Tensor

from fastkge_kernels.backend import Precision
from fastkge_kernels.entity_rows import Entities
from fastkge_kernels.rank.reference import all_scores
from fastkge_kernels.scoring.reference import known_mask
from fastkge_kernels.scoring.types import KnownAnswers, Queries


def top_k(
    queries: Queries,
    entities: Entities,
    k: int,
    bias: Tensor | None,
    known: KnownAnswers | None,
    precision: Precision,
) -> tuple[Tensor, Tensor]:
    scores = all_scores(queries, entities, bias, precision)
    if known is not None:
        scores = scores.masked_fill(known_mask(known, scores.shape[1]) & ~scores.isnan(), -torch.inf)
    scores, ids = scores.sort(dim=1, descending=True, stable=True)
    scores, ids = scores[:, :k], ids[:, :k]
    return scores, ids.masked_fill(scores == -torch.inf, -1)
