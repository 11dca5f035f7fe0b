"""Which table rows a tile's columns hold, and which of its cells are positives and negatives.

Column blocks by MODE:

    all     the table's rows in order
    shared  the negatives, then one block of the tile's own targets, of which only the diagonal counts
    own     one query's negatives, then its target

So a target goes through the same arithmetic as its rivals.
"""

import triton
import triton.language as tl

from fastkge_kernels.scoring.triton.known import known_among, known_in_range


@triton.jit
def label_tile(
    targets, negatives, entity_ids, starts, ends, answers,
    batch, table_rows, negative_count, answer_count, first_query, block,
    MODE: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_E: tl.constexpr,
):  # fmt: skip
    """Query rows [Q] and table rows [E], both in range; which columns exist [E]; positives and negatives.

    The last two are bool [Q, E]. A masked cell, or one past an edge, is neither.
    """
    queries = first_query + tl.arange(0, BLOCK_Q)
    query_rows = tl.minimum(queries, batch - 1)
    lanes = tl.arange(0, BLOCK_E)
    columns = block * BLOCK_E + lanes
    excluded = tl.zeros((BLOCK_Q, BLOCK_E), tl.int1)
    if MODE == "all":
        exists = columns < table_rows
        rows = tl.minimum(columns, table_rows - 1)
        if answers is not None:
            excluded = known_in_range(
                starts, ends, answers, answer_count, query_rows, block * BLOCK_E, BLOCK_E
            )
        if targets is None:
            positive = excluded
        else:
            positive = _load_rows(targets + query_rows, table_rows)[:, None] == columns[None, :]
            excluded |= positive
        negative = exists[None, :] & ~excluded
    else:
        drawn = columns < negative_count
        if MODE == "shared":
            tl.static_assert(BLOCK_Q <= BLOCK_E)
            is_target = (
                (block * BLOCK_E >= negative_count) & (lanes < BLOCK_Q) & (first_query + lanes < batch)
            )
            positive = is_target[None, :] & (queries[:, None] == first_query + lanes[None, :])
            sources = tl.where(
                drawn, negatives + columns, targets + tl.minimum(first_query + lanes, batch - 1)
            )
        else:
            is_target = columns == negative_count
            positive = is_target[None, :]
            own = negatives + first_query.to(tl.int64) * negative_count
            sources = tl.where(drawn, own + columns, targets + first_query)
        exists = drawn | is_target
        rows = _load_rows(sources, table_rows)
        ids, target_ids = rows, _load_rows(targets + query_rows, table_rows)
        if entity_ids is not None:
            ids, target_ids = tl.load(entity_ids + ids), tl.load(entity_ids + target_ids)
        if answers is not None:
            excluded = known_among(starts, ends, answers, answer_count, first_query, batch, ids, BLOCK_Q)
        negative = drawn[None, :] & ~excluded & (target_ids[:, None] != ids[None, :])
    inside = (queries < batch)[:, None] & exists[None, :]
    return query_rows, rows, exists, positive & inside, negative & inside


@triton.jit
def _load_rows(pointers, table_rows):
    return tl.minimum(tl.maximum(tl.load(pointers), 0), table_rows - 1).to(tl.int32)
