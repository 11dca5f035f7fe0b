"""Score the targets, then count the rivals that beat them.

Both passes are one kernel, switched at run time. They then run the same instructions, and a rival whose row
equals the target's gets the same bits, whatever layouts the compiler chose.
"""

import torch
import triton
import triton.language as tl

from fastkge_kernels.scoring.triton.filtered_tile import filter_tile, grouped_position
from fastkge_kernels.scoring.triton.scores import score_tile

# Filtered entities score −inf, so real scores are raised to this to stay above them.
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit(
    do_not_specialize=["counting", "first", "row_count", "entity_count", "query_count", "answer_count"],
    do_not_specialize_on_alignment=["bias"],
)
def rank_tiles(
    rows, bias, targets, query_index, target_bounds, target_scores, ranks, counting, first, row_count,
    entity_count, vectors, normals, margin, query_count, starts, ends, answers, answer_count,
    WIDTH: tl.constexpr, METRIC: tl.constexpr, BF16: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Scoring: `rows` are those of the targets from `first` on, and a program owns BLOCK_Q of them.

    Counting: `rows` are the entities from `first` on. A program owns BLOCK_Q queries by BLOCK_E entities,
    and adds to the rank of every target of those queries.
    """
    tl.static_assert(BLOCK_Q <= BLOCK_E)
    lanes, columns = tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_E)
    if counting != 0:
        query_tile, entity_tile = grouped_position(tl.cdiv(query_count, BLOCK_Q), tl.cdiv(row_count, BLOCK_E))
        first_row = entity_tile * BLOCK_E
        asked = query_tile.to(tl.int64) * BLOCK_Q + lanes
    else:
        query_tile = 0
        first_row = tl.program_id(0) * BLOCK_Q
        asked = tl.load(query_index + first + tl.minimum(first_row + lanes, row_count - 1))
    query_rows = tl.minimum(tl.maximum(asked, 0), query_count - 1).to(tl.int32)
    entity_rows = tl.minimum(first_row + columns, row_count - 1)
    scores = score_tile(
        vectors, normals, rows, bias, query_rows, entity_rows, margin, WIDTH, METRIC, BF16, BLOCK_D
    )
    scores = tl.maximum(scores, _LOWEST, propagate_nan=tl.PropagateNan.ALL)

    if counting != 0:
        first_id = first + first_row
        scores = filter_tile(
            scores, starts, ends, answers, answer_count, query_rows, first_id, row_count - first_row
        )
        _count_rivals(scores, targets, query_index, target_bounds, target_scores, ranks, query_tile, first_id)
    else:
        mine, real = first + first_row + lanes, first_row + lanes < row_count
        diagonal = tl.sum(tl.where(lanes[:, None] == columns[None, :], scores, 0.0), 1)
        tl.store(target_scores + mine, diagonal, real)
        target = tl.load(targets + mine, real, 0)
        previous = tl.load(query_index + mine - 1, real & (mine > 0), 0)
        valid = (target >= 0) & (target < entity_count) & (asked == query_rows) & (asked >= previous)
        tl.store(ranks + mine, tl.where(valid, 1.0, float("nan")).to(tl.float64), real)


@triton.jit
def _count_rivals(scores, targets, query_index, target_bounds, target_scores, ranks, query_tile, first_id):
    """Each target takes its query's row of the tile. Halves add exactly in float64, in any order."""
    BLOCK_Q: tl.constexpr = scores.shape[0]
    BLOCK_E: tl.constexpr = scores.shape[1]
    end = tl.load(target_bounds + query_tile + 1)
    start = tl.load(target_bounds + query_tile)
    while start < end:
        mine = start + tl.arange(0, BLOCK_Q)
        real = mine < end
        row = tl.load(query_index + mine, real, 0).to(tl.int32) & (BLOCK_Q - 1)
        rivals = tl.gather(scores, tl.broadcast_to(row[:, None], (BLOCK_Q, BLOCK_E)), 0)
        own = tl.load(target_scores + mine, real, 0.0)[:, None]
        own_column = tl.load(targets + mine, real, 0).to(tl.int32) - first_id
        ahead = tl.where(
            rivals > own, 1.0, tl.where(rivals == own, 0.5, tl.where(rivals < own, 0.0, float("nan")))
        )
        ahead = tl.sum(tl.where(tl.arange(0, BLOCK_E)[None, :] == own_column[:, None], 0.0, ahead), 1)
        tl.atomic_add(ranks + mine, ahead.to(tl.float64), real & (ahead != 0), sem="relaxed")
        start += BLOCK_Q
