"""The `torch` backend: the reference's counting, a tile at a time."""

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Precision
from fastkge_kernels.ops.rank.problem import check_targets
from fastkge_kernels.scoring.chunked import Tiles, known_between
from fastkge_kernels.scoring.entity_rows import Entities, table_shape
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
    if not torch.compiler.is_compiling():
        check_targets(targets, query_index, table_shape(entities)[0], len(queries.vectors))
    tiles = Tiles(queries, entities, bias, precision, len(targets))
    ranks = torch.ones_like(targets, dtype=torch.float32 if targets.is_mps else torch.float64)
    own = [tiles.score(query_index[run], tiles.fetch(targets[run])).diag()[:, None] for run in tiles.runs]
    for first, ids, fetched in tiles.chunks() if own else ():
        for run, wanted in zip(tiles.runs, own, strict=True):
            scores = tiles.score(query_index[run], fetched)[:, : len(ids)]
            rivals = ids != targets[run, None]
            if known is not None:
                rivals &= ~known_between(known.select(query_index[run]), first, len(ids))
            halves = ((scores > wanted) & rivals).sum(1) + ((scores >= wanted) & rivals).sum(1)
            ranks[run] += torch.where(scores.isnan().any(1), torch.nan, halves.to(ranks) / 2)
    return ranks
