"""Which entities of a tile are known answers of its queries.

`starts`, `ends` and `answers` point to the contiguous fields of a `KnownAnswers`, and `answer_count` is the
length of the last. `query_rows` [Q] must be in range.
"""

import triton
import triton.language as tl


@triton.jit
def known_among(starts, ends, answers, answer_count, first_query, batch, entity_ids, BLOCK_Q: tl.constexpr):
    """bool [BLOCK_Q, E] for the queries from `first_query` on and any `entity_ids` [E]: a search a pair.

    Searches take many registers, so they run a group of queries at a time and leave one bit a query.
    """
    tl.static_assert(BLOCK_Q <= 64)
    GROUP: tl.constexpr = 32 if BLOCK_Q > 32 else BLOCK_Q
    words = tl.zeros(entity_ids.shape, tl.int64)
    for first in range(0, BLOCK_Q, GROUP):
        group = first + tl.arange(0, GROUP)
        query_rows = tl.minimum(first_query + group, batch - 1)
        lists, lengths = _answer_lists(starts, ends, answers, answer_count, query_rows)
        places = _count_smaller(lists[:, None], lengths[:, None], entity_ids[None, :])
        inside = places < lengths[:, None]
        found = inside & (tl.load(lists[:, None] + places, inside) == entity_ids[None, :])
        words += tl.sum(found.to(tl.int64) << group.to(tl.int64)[:, None], 0)
    return ((words[None, :] >> tl.arange(0, BLOCK_Q).to(tl.int64)[:, None]) & 1) != 0


@triton.jit
def known_in_range(starts, ends, answers, answer_count, query_rows, first, BLOCK_E: tl.constexpr):
    """bool [Q, BLOCK_E] for the entities from `first` on: one search a query, then a bit for each answer."""
    tl.static_assert(BLOCK_E <= 128)
    STEP: tl.constexpr = 16
    lists, lengths = _answer_lists(starts, ends, answers, answer_count, query_rows)
    places = _count_smaller(lists, lengths, first)[:, None] + tl.arange(0, STEP)[None, :]
    low = tl.zeros(query_rows.shape, tl.int64)
    high = low
    most_found = tl.full((), STEP, tl.int32)
    while most_found == STEP:
        inside = places < lengths[:, None]
        offsets = tl.load(lists[:, None] + places, inside).to(tl.int64) - first
        inside &= offsets < BLOCK_E
        # Answers are distinct, so summing their bits sets them.
        bits = inside.to(tl.int64) << (offsets & 63)
        low += tl.sum(tl.where(offsets < 64, bits, 0), 1)
        if BLOCK_E > 64:
            high += tl.sum(tl.where(offsets < 64, 0, bits), 1)
        most_found = tl.max(tl.sum(inside.to(tl.int32), 1))
        places += STEP
    columns = tl.arange(0, BLOCK_E)[None, :]
    words = tl.where(columns < 64, low[:, None], high[:, None])
    return ((words >> (columns & 63).to(tl.int64)) & 1) != 0


@triton.jit
def _answer_lists(starts, ends, answers, answer_count, query_rows):
    """A pointer to each query's answers and their number, clamped to the index."""
    start = tl.minimum(tl.maximum(tl.load(starts + query_rows), 0), answer_count)
    end = tl.minimum(tl.maximum(tl.load(ends + query_rows), start), answer_count)
    return answers + start, (end - start).to(tl.int32)


@triton.jit
def _count_smaller(lists, lengths, entity_ids):
    """How many answers are below each id. All lists take the steps that the longest needs."""
    counts = tl.zeros((lengths + entity_ids).shape, tl.int32)
    undecided = tl.max(lengths)
    while undecided > 0:
        step = (undecided + 1) // 2
        inside = counts + step <= lengths
        smaller = inside & (tl.load(lists + (counts + step - 1), inside) < entity_ids)
        counts += tl.where(smaller, step, 0)
        undecided -= step
    return counts
