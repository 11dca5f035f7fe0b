"""The best entities, by a stable sort of the whole score matrix."""

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Precision
from fastkge_kernels.scoring.entity_rows import Entities
from fastkge_kernels.scoring.reference import all_scores, known_mask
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
    return best_of(scores, torch.arange(scores.shape[1], device=scores.device).expand_as(scores), k)


def best_of(scores: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Equal scores keep their order."""
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    return scores[:, :k], ids.gather(1, order[:, :k]).masked_fill(scores[:, :k] == -torch.inf, -1)
