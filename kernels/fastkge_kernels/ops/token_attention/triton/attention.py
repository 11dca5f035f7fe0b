"""Multi-head attention within a program's rows, forward and backward.

Samples are packed into groups of 16 or 32 rows, whose scores are masked block-diagonally. Tiles are
[stacked (group, head) pairs, rows of a group, columns of a head], so each warp has a pair to itself.
The loops seldom run twice and are not pipelined, which would take most of the shared memory.
"""

import triton
import triton.language as tl

from fastkge_kernels.common.triton.tiles import dot, to_storage


@triton.jit
def attend(qkv, context, count, P: tl.constexpr):
    """context = softmax(q kᵀ / √head width) v. Both pointers are at the program's first row."""
    for pair in tl.range(0, P.rows // P.group_rows * P.heads, P.stacked_heads, num_stages=1):
        probabilities = _probabilities(qkv, count, pair, P)
        for column in tl.range(0, P.width // P.heads, P.head_columns, num_stages=1):
            v = _load(qkv + 2 * P.width, 3, count, pair, column, P)
            _store(context, 1, count, pair, column, dot(probabilities, v, None, P.bf16), P)


@triton.jit
def attend_backward(qkv, d_context, d_qkv, count, P: tl.constexpr):
    for pair in tl.range(0, P.rows // P.group_rows * P.heads, P.stacked_heads, num_stages=1):
        probabilities = _probabilities(qkv, count, pair, P)
        d_probabilities = _inner_products(d_context, 1, qkv + 2 * P.width, count, pair, P)
        d_probabilities -= tl.sum(probabilities * d_probabilities, 2, keep_dims=True)
        d_scores = probabilities * d_probabilities * (P.width // P.heads) ** -0.5
        for column in tl.range(0, P.width // P.heads, P.head_columns, num_stages=1):
            q = _load(qkv, 3, count, pair, column, P)
            k = _load(qkv + P.width, 3, count, pair, column, P)
            d_out = _load(d_context, 1, count, pair, column, P)
            d_q = dot(d_scores, k, None, P.bf16)
            _store(d_qkv, 3, count, pair, column, d_q, P)
            d_k = dot(tl.trans(d_scores, 0, 2, 1), q, None, P.bf16)
            _store(d_qkv + P.width, 3, count, pair, column, d_k, P)
            d_v = dot(tl.trans(probabilities, 0, 2, 1), d_out, None, P.bf16)
            _store(d_qkv + 2 * P.width, 3, count, pair, column, d_v, P)


@triton.jit
def _probabilities(qkv, count, pair, P: tl.constexpr):
    scores = _inner_products(qkv, 3, qkv + P.width, count, pair, P) * (P.width // P.heads) ** -0.5
    # Padding rows form samples of their own, so no row is wholly masked.
    sample = tl.arange(0, P.group_rows) // (2 * P.tokens)
    scores = tl.where(sample[None, :, None] == sample[None, None, :], scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 2, keep_dims=True))
    return weights / tl.sum(weights, 2, keep_dims=True)


@triton.jit
def _inner_products(left, LEFT_WIDTHS: tl.constexpr, right, count, pair, P: tl.constexpr):
    """`left @ rightᵀ` in each head, where `right` is the keys or the values within qkv."""
    PAIRS: tl.constexpr = P.stacked_heads
    ROWS: tl.constexpr = P.group_rows
    total = tl.zeros((PAIRS, ROWS, ROWS), tl.float32)
    for column in tl.range(0, P.width // P.heads, P.head_columns, num_stages=1):
        a = _load(left, LEFT_WIDTHS, count, pair, column, P)
        b = _load(right, 3, count, pair, column, P)
        total = dot(a, tl.trans(b, 0, 2, 1), total, P.bf16)
    return total


@triton.jit
def _locate(WIDTHS: tl.constexpr, count, first_pair, first_column, P: tl.constexpr):
    """Offsets and mask in a buffer whose rows are WIDTHS token widths long."""
    USED_ROWS: tl.constexpr = 2 * P.tokens * P.group_samples
    HEAD_WIDTH: tl.constexpr = P.width // P.heads
    pair = first_pair + tl.arange(0, P.stacked_heads)[:, None, None]
    place = tl.arange(0, P.group_rows)[None, :, None]
    column = first_column + tl.arange(0, P.head_columns)[None, None, :]
    row = pair // P.heads * USED_ROWS + place
    offsets = row * (WIDTHS * P.width) + pair % P.heads * HEAD_WIDTH + column
    return offsets, (place < USED_ROWS) & (row < count) & (column < HEAD_WIDTH)


@triton.jit
def _load(buffer, WIDTHS: tl.constexpr, count, pair, column, P: tl.constexpr):
    offsets, mask = _locate(WIDTHS, count, pair, column, P)
    return tl.load(buffer + offsets, mask, other=0)


@triton.jit
def _store(buffer, WIDTHS: tl.constexpr, count, pair, column, tile, P: tl.constexpr):
    offsets, mask = _locate(WIDTHS, count, pair, column, P)
    tl.store(buffer + offsets, to_storage(tile, buffer), mask)
