"""The best entities a cache-sized tile at a time, selecting only among each tile's best groups of columns."""

from typing import cast

import torch
from torch import Tensor

from fastkge_kernels.backend import Precision
from fastkge_kernels.entity_rows import Entities
from fastkge_kernels.rank.operands import flatten, unflatten
from fastkge_kernels.rank.score_tiles import ALIGNMENT, ScoreTiles
from fastkge_kernels.scoring.torch_backend import scores as all_scores
from fastkge_kernels.scoring.types import KnownAnswers, Queries

_GROUP = ALIGNMENT // 2
_FEW_SCORES = 1 << 16  # selecting among this many costs less than the calls that would prune them


def top_k(
    queries: Queries,
    entities: Entities,
    k: int,
    bias: Tensor | None,
    known: KnownAnswers | None,
    precision: Precision,
) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_compiling() and isinstance(entities, Tensor):
        if torch.onnx.is_in_onnx_export() and known is None:
            # ONNX's TopK gives ties to the lower index.
            scores, ids = all_scores(queries, entities, bias, precision).topk(k)
        else:
            scores, ids = _opaque(*flatten(queries, known), entities, k, bias, precision)
    else:
        scores, ids = _select(queries, entities, k, bias, known, precision)
    return scores, ids.masked_fill(scores == -torch.inf, -1)


def _select(
    queries: Queries,
    entities: Entities,
    k: int,
    bias: Tensor | None,
    known: KnownAnswers | None,
    precision: Precision,
) -> tuple[Tensor, Tensor]:
    tiles = ScoreTiles(queries, entities, bias, known, precision, whole_up_to=_FEW_SCORES)
    if tiles.whole:
        scores, ids = _stable_top(next(iter(tiles)).scores, k)
        return scores.contiguous(), ids.contiguous()
    scores = queries.vectors.new_full((len(queries.vectors), k), -torch.inf, dtype=torch.float32)
    ids = torch.zeros_like(scores, dtype=torch.int64)
    for block, first, tile in tiles:
        best, best_ids = scores[tiles.blocks[block]], ids[tiles.blocks[block]]
        candidates, columns = _candidates(tile, best[:, -1:], k)
        # Ids ascend among equal scores, from the best so far into the tile.
        merged, order = _stable_top(torch.cat([best, candidates], 1), k)
        best.copy_(merged)
        best_ids.copy_(torch.cat([best_ids, columns + first], 1).gather(1, order))
    return scores, ids


def _candidates(tile: Tensor, bar: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Scores and columns that include each row's k best above its `bar`: those of its k best groups."""
    groups = tile.view(len(tile), -1, _GROUP)
    peaks = groups.amax(2)
    needed = min(k, groups.shape[1] - int((peaks <= bar).sum(1).min()))
    chosen = _stable_top(peaks, needed)[1].sort()[0]
    columns = (chosen[:, :, None] * _GROUP + torch.arange(_GROUP, device=tile.device)).flatten(1)
    return tile.gather(1, columns), columns


def _stable_top(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk` that gives ties to the lower column. It sorts only the rows that have ties or NaN."""
    values, columns = scores.topk(min(k + 1, scores.shape[1]))
    (tied,) = (values[:, :-1] > values[:, 1:]).all(1).logical_not_().nonzero(as_tuple=True)
    if len(tied):
        columns[tied] = scores[tied].argsort(dim=1, descending=True, stable=True)[:, : columns.shape[1]]
    return values[:, :k], columns[:, :k]


@torch.library.custom_op("fastkge::top_k_by_tiles", mutates_args=())
def _opaque(
    tensors: list[Tensor | None],
    metric: str,
    margin: float,
    entities: Tensor,
    k: int,
    bias: Tensor | None,
    precision: str,
) -> tuple[Tensor, Tensor]:
    """The loops depend on the data, so `torch.compile` sees one operator."""
    queries, known = unflatten(tensors, metric, margin)
    return _select(queries, entities, k, bias, known, cast(Precision, precision))


@_opaque.register_fake
def _(
    tensors: list[Tensor], metric: str, margin: float, entities: Tensor, k: int, *_: object
) -> tuple[Tensor, Tensor]:
    scores = entities.new_empty(tensors[0].shape[0], k, dtype=torch.float32)
    return scores, torch.empty_like(scores, dtype=torch.int64)
