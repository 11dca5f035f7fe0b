"""Filtered ranks from the whole score matrix."""

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Precision
from fastkge_kernels.scoring import reference as scoring
from fastkge_kernels.scoring.entity_rows import Entities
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
    scores = scoring.all_scores(queries, entities, bias, precision)[query_index]
    rivals = torch.arange(scores.shape[1], device=scores.device) != targets[:, None]
    if known is not None:
        rivals &= ~scoring.known_mask(known, scores.shape[1])[query_index]
    own = scores.gather(1, targets[:, None])
    better, tied = ((scores > own) & rivals).sum(1), ((scores == own) & rivals).sum(1)
    return torch.where(scores.isnan().any(1), torch.nan, 1 + better + tied.double() / 2)
