"""Tile functions of the forward and backward kernels. `P` is the `Plan`.

Every buffer is read as a contiguous matrix of `COLUMNS` columns, its leading axes flattened. A program's
part of it is the `count` rows from row `first`, which is int64. Padding loads as zero.
"""

import triton
import triton.language as tl

from fastkge_kernels.common.triton.tiles import dot, to_storage
from fastkge_kernels.ops.token_attention.weights import NORM_EPSILON

EPSILON = tl.constexpr(NORM_EPSILON)


@triton.jit
def own_rows(batch, P: tl.constexpr):
    """This program's first row and row count, and the rows of the whole batch."""
    total = tl.cast(batch, tl.int64) * (2 * P.tokens)
    first = tl.program_id(0).to(tl.int64) * (2 * P.tokens * P.samples)
    return first, tl.minimum(total - first, 2 * P.tokens * P.samples).to(tl.int32), total


@triton.jit
def _locate(matrix, first, count, first_column, COLUMNS: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    row = tl.arange(0, M)[:, None]
    column = first_column + tl.arange(0, N)[None, :]
    return matrix + first * COLUMNS + (row * COLUMNS + column), (row < count) & (column < COLUMNS)


@triton.jit
def load_tile(matrix, first, count, first_column, COLUMNS: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    pointers, mask = _locate(matrix, first, count, first_column, COLUMNS, M, N)
    return tl.load(pointers, mask, other=0)


@triton.jit
def store_tile(matrix, first, count, first_column, COLUMNS: tl.constexpr, tile):
    pointers, mask = _locate(matrix, first, count, first_column, COLUMNS, tile.shape[0], tile.shape[1])
    tl.store(pointers, to_storage(tile, matrix), mask)


@triton.jit
def load_tokens(matrix, first, count, P: tl.constexpr):
    """Whole rows of a buffer that is as wide as a token."""
    return load_tile(matrix, first, count, 0, P.width, P.rows, P.padded_width)


@triton.jit
def load_vector(matrix, row, first_column, COLUMNS: tl.constexpr, N: tl.constexpr):
    """[1, N] of one row, as float32."""
    column = first_column + tl.arange(0, N)
    return tl.load(matrix + row * COLUMNS + column, column < COLUMNS, other=0).to(tl.float32)[None, :]


@triton.jit
def locate_embeddings(first, count, P: tl.constexpr):
    """Each element's offset in `entity` or `relation`, and the masks of the elements in each."""
    row = tl.arange(0, P.rows)[:, None]
    column = tl.arange(0, P.padded_width)[None, :]
    token = first // 2 + (row // (2 * P.tokens) * P.tokens + row % P.tokens)
    inside = (row < count) & (column < P.width)
    return token * P.width + column, inside & is_entity(P), inside & ~is_entity(P)


@triton.jit
def load_embeddings(entity, relation, first, count, P: tl.constexpr):
    offsets, in_entity, in_relation = locate_embeddings(first, count, P)
    entity_tokens = tl.load(entity + offsets, in_entity, other=0).to(tl.float32)
    return entity_tokens + tl.load(relation + offsets, in_relation, other=0).to(tl.float32)


@triton.jit
def is_entity(P: tl.constexpr):
    return tl.arange(0, P.rows)[:, None] % (2 * P.tokens) < P.tokens


@triton.jit
def load_by_side(pair, P: tl.constexpr):
    """`pair[0]` in the rows of entity tokens, and `pair[1]` in those of relation tokens."""
    for_entity = load_vector(pair, 0, 0, P.width, P.padded_width)
    return tl.where(is_entity(P), for_entity, load_vector(pair, 1, 0, P.width, P.padded_width))


@triton.jit
def standardize(x, P: tl.constexpr):
    """Rows with mean 0 and variance 1, and the reciprocal of each row's deviation."""
    inside = tl.arange(0, P.padded_width)[None, :] < P.width
    centred = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / P.width, 0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / P.width + EPSILON)
    return centred * inverse_deviation, inverse_deviation


@triton.jit
def drop(x, keep, scale, first, count, P: tl.constexpr):
    if keep is not None:
        x = tl.where(load_tokens(keep, first, count, P) != 0, x * scale, 0)
    return x


@triton.constexpr_function
def _depth(inner, columns, weight_tile):
    return max(16, min(weight_tile // columns, 128, 1 << (inner - 1).bit_length()))


@triton.jit
def product(
    source,
    first,
    count,
    matrices,
    layer,
    first_column,
    INNER: tl.constexpr,
    COLUMNS: tl.constexpr,
    N: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    P: tl.constexpr,
):
    """N columns of `source @ matrices[layer]`, which is [INNER, COLUMNS] after any transposition."""
    K: tl.constexpr = _depth(INNER, N, P.weight_tile)
    M: tl.constexpr = P.rows  # Triton 3.6 takes no field of a constant in a shape
    total = tl.zeros((M, N), tl.float32)
    for k in range(0, INNER, K):
        left = load_tile(source, first, count, k, INNER, M, K)
        if TRANSPOSE:
            start = layer * COLUMNS + first_column
            right = tl.trans(load_tile(matrices, start, COLUMNS - first_column, k, INNER, N, K))
        else:
            right = load_tile(matrices, layer * INNER + k, INNER - k, first_column, COLUMNS, K, N)
        total = dot(left, right, total, P.bf16)
    return total
