"""Filtered ranks a cache-sized tile at a time. Each query is scored once, however many targets it has."""

from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from fastkge_kernels.backend import Precision
from fastkge_kernels.entity_rows import Entities, table_shape
from fastkge_kernels.rank.operands import flatten, unflatten
from fastkge_kernels.rank.score_tiles import ScoreTiles
from fastkge_kernels.scoring.types import KnownAnswers, Queries

# Filtered entities score −inf, so real scores are raised to this to stay above them.
_LOWEST = torch.finfo(torch.float32).min


def rank(
    queries: Queries,
    entities: Entities,
    targets: Tensor,
    query_index: Tensor,
    bias: Tensor | None,
    known: KnownAnswers | None,
    precision: Precision,
) -> Tensor:
    if torch.compiler.is_compiling() and isinstance(entities, Tensor):
        ranks: Tensor = _opaque(*flatten(queries, known), entities, targets, query_index, bias, precision)
        return ranks
    return _rank(queries, entities, targets, query_index, bias, known, precision)


def _rank(
    queries: Queries,
    entities: Entities,
    targets: Tensor,
    query_index: Tensor,
    bias: Tensor | None,
    known: KnownAnswers | None,
    precision: Precision,
) -> Tensor:
    _check_ids(targets, query_index, table_shape(entities)[0], len(queries.vectors))
    tiles = ScoreTiles(queries, entities, bias, known, precision, lowest=_LOWEST)

    # A run is some of one block's targets: no more than the columns of a tile.
    edges = query_index.new_tensor([0, *(block.stop for block in tiles.blocks)])
    runs = [
        [slice(start, min(start + tiles.width, end)) for start in range(begin, end, tiles.width)]
        for begin, end in pairwise(torch.searchsorted(query_index.contiguous(), edges).tolist())
    ]
    rows = query_index % tiles.height
    own = targets.new_empty(len(targets), 1, dtype=torch.float32)
    for block, block_runs in enumerate(runs):
        for run in block_runs:
            own[run, 0] = tiles.score_ids(block, targets[run]).gather(0, rows[None, run])[0]

    # A rival adds (1 + sign(its score − the target's)) / 2. Sums of signs are exact in float32 within a tile,
    # and much faster than sums of booleans.
    doubled = torch.full_like(targets, 2)
    highest = own.new_zeros(len(queries.vectors))  # NaN once a score is
    for block, first, scores in tiles:
        highest[tiles.blocks[block]].clamp_(min=scores.amax(1))
        for run in runs[block]:
            signs = scores.index_select(0, rows[run]).sub_(own[run]).sign_()
            columns = targets[run] - first
            (inside,) = ((columns >= 0) & (columns < tiles.width)).nonzero(as_tuple=True)
            signs[inside, columns[inside]] = -1
            doubled[run] += signs.sum(1).long() + tiles.width
    return torch.where(highest.isnan()[query_index], torch.nan, doubled.to(_rank_dtype(targets)) / 2)


def _rank_dtype(targets: Tensor) -> torch.dtype:
    return torch.float32 if targets.device.type == "mps" else torch.float64


def _check_ids(targets: Tensor, query_index: Tensor, num_entities: int, num_queries: int) -> None:
    if ((targets < 0) | (targets >= num_entities)).any():
        raise ValueError(f"targets must be entity ids from 0 to {num_entities - 1}")
    if ((query_index < 0) | (query_index >= num_queries)).any() or (query_index[1:] < query_index[:-1]).any():
        raise ValueError(f"query_index must be ascending, and from 0 to {num_queries - 1}")


@torch.library.custom_op("fastkge::rank_by_tiles", mutates_args=())
def _opaque(
    tensors: list[Tensor | None],
    metric: str,
    margin: float,
    entities: Tensor,
    targets: Tensor,
    query_index: Tensor,
    bias: Tensor | None,
    precision: str,
) -> Tensor:
    """The loops depend on the data, so `torch.compile` sees one operator."""
    queries, known = unflatten(tensors, metric, margin)
    return _rank(queries, entities, targets, query_index, bias, known, cast(Precision, precision))


@_opaque.register_fake
def _(
    tensors: list[Tensor | None], metric: str, margin: float, entities: Tensor, targets: Tensor, *_: object
) -> Tensor:
    return targets.new_empty(targets.shape, dtype=_rank_dtype(targets))
