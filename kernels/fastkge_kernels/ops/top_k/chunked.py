"""The `torch` backend: the reference's stable sort, of the best so far and one tile at a time."""

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Precision
from fastkge_kernels.ops.top_k.reference import best_of
from fastkge_kernels.scoring.chunked import Tiles, known_between
from fastkge_kernels.scoring.entity_rows import Entities
from fastkge_kernels.scoring.types import KnownAnswers, Queries


def top_k(
    queries: Queries,
    entities: Entities,
    k: int,
    bias: Tensor | None,
    known: KnownAnswers | None,
    precision: Precision,
) -> tuple[Tensor, Tensor]:
    batch, device = len(queries.vectors), queries.vectors.device
    tiles, asked = Tiles(queries, entities, bias, precision, batch), torch.arange(batch, device=device)
    best, best_ids = torch.full((batch, k), -torch.inf, device=device), asked.new_full((batch, k), -1)
    for first, ids, fetched in tiles.chunks():
        for run in tiles.runs:
            scores = tiles.score(asked[run], fetched)[:, : len(ids)]
            if known is not None:
                is_known = known_between(known.select(run), first, len(ids))
                scores = scores.masked_fill(is_known & ~scores.isnan(), -torch.inf)
            columns = torch.cat([best_ids[run], ids.expand_as(scores)], 1)
            best[run], best_ids[run] = best_of(torch.cat([best[run], scores], 1), columns, k)
    return best, best_ids
