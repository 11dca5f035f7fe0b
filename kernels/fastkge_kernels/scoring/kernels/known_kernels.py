"""Which entities of a tile are known answers of its queries.

`starts`, `ends` and `answers` point to the contiguous fields of a `KnownAnswers`, and `answer_count` is the
length of the last. `query_rows` [Q] must be in range.
"""

import triton
import triton.language as tl


@triton.jit
def known_among(starts, ends, answers, answer_count, query_rows, entity_ids):
    """bool [Q, E] for any `entity_ids` [E], by a binary search for each pair."""
    lists, lengths = _answer_lists(starts, ends, answers, answer_count, query_rows)
    lists, lengths, entity_ids = lists[:, None], lengths[:, None], entity_ids[None, :]
    places = _count_smaller(lists, lengths, entity_ids)
    inside = places < lengths
    return inside & (tl.load(lists + places, inside) == entity_ids)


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
