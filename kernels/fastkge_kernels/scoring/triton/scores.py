"""The one way a tile of queries scores a tile of entities.

`vectors`, `normals` and `entities` point to contiguous [rows, WIDTH] matrices of any float dtype, and
`normals` and `bias` may be None. `query_rows` [Q] and `entity_rows` [E] are row numbers in any order. They
are not masked, so clamp them into range and discard the scores that result. Q is 1 or at least 16; E and
BLOCK_D are at least 16. An L1 tile holds Q × E × BLOCK_D differences in registers: keep that near 8,192.
"""

import triton
import triton.language as tl

from fastkge_kernels.common.triton.tiles import INTERPRETED, _round_to_bf16, dot


@triton.jit
def score_tile(
    vectors, normals, entities, bias, query_rows, entity_rows, margin,
    WIDTH: tl.constexpr, METRIC: tl.constexpr, BF16: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """float32 scores [Q, E]. L1 ignores BF16: it has no tensor-core rate to gain from rounding."""
    scores, _, _ = score_tile_and_projections(
        vectors, normals, entities, bias, query_rows, entity_rows, margin, WIDTH, METRIC, BF16, BLOCK_D
    )
    return scores


@triton.jit
def score_tile_and_projections(
    vectors, normals, entities, bias, query_rows, entity_rows, margin,
    WIDTH: tl.constexpr, METRIC: tl.constexpr, BF16: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Scores, and what their gradients need with normals: p = w·e and ∂score/∂p. All are [Q, E]."""
    if METRIC == "l1":
        scores, projections, slopes = _l1_tile(
            vectors, normals, entities, query_rows, entity_rows, WIDTH, BLOCK_D
        )
    else:
        scores, projections, slopes = _product_tile(
            vectors, normals, entities, query_rows, entity_rows, WIDTH, METRIC, BF16, BLOCK_D
        )
    if bias is not None:
        scores += tl.load(bias + entity_rows).to(tl.float32)[None, :]
    return scores + tl.cast(margin, tl.float32), projections, slopes


@triton.jit
def _product_tile(
    vectors, normals, entities, query_rows, entity_rows,
    WIDTH: tl.constexpr, METRIC: tl.constexpr, BF16: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """‖q − e + p w‖² = q·q + e·e − 2 q·e + p (2 q·w + p (w·w − 2)), all from the same rounded operands."""
    qe = tl.zeros((query_rows.shape[0], entity_rows.shape[0]), tl.float32)
    projections, slopes = qe, qe
    qq = tl.zeros(query_rows.shape, tl.float32)
    qw, ww = qq, qq
    ee = tl.zeros(entity_rows.shape, tl.float32)
    for start in range(0, WIDTH, BLOCK_D):
        q = load_rows(vectors, query_rows, start, WIDTH, BLOCK_D)
        e = load_rows(entities, entity_rows, start, WIDTH, BLOCK_D)
        qe = _add_inner_products(q, e, qe, BF16)
        if METRIC == "l2":
            qq += _row_products(q, q, BF16)
            ee += _row_products(e, e, BF16)
        if normals is not None:
            w = load_rows(normals, query_rows, start, WIDTH, BLOCK_D)
            projections = _add_inner_products(w, e, projections, BF16)
            qw += _row_products(q, w, BF16)
            ww += _row_products(w, w, BF16)
    scores = qe
    if METRIC == "l2":
        scores = 2 * qe - qq[:, None] - ee[None, :]
    if normals is not None:
        curvature = projections * (ww[:, None] - 2)
        scores -= projections * (2 * qw[:, None] + curvature)
        slopes = -2 * (qw[:, None] + curvature)
    return scores, projections, slopes


@triton.jit
def _l1_tile(vectors, normals, entities, query_rows, entity_rows, WIDTH: tl.constexpr, BLOCK_D: tl.constexpr):
    scores = tl.zeros((query_rows.shape[0], entity_rows.shape[0]), tl.float32)
    projections, slopes = scores, scores
    if normals is not None:
        for start in range(0, WIDTH, BLOCK_D):
            w = load_rows(normals, query_rows, start, WIDTH, BLOCK_D)
            e = load_rows(entities, entity_rows, start, WIDTH, BLOCK_D)
            projections = _add_inner_products(w, e, projections, False)
    # Differences are [BLOCK_D, Q, E]: threads spread over the last axes, so a sum over d stays in a thread.
    for start in range(0, WIDTH, BLOCK_D):
        q = tl.trans(load_rows(vectors, query_rows, start, WIDTH, BLOCK_D).to(tl.float32))[:, :, None]
        e = tl.trans(load_rows(entities, entity_rows, start, WIDTH, BLOCK_D).to(tl.float32))[:, None, :]
        differences = q - e
        if normals is not None:
            w = tl.trans(load_rows(normals, query_rows, start, WIDTH, BLOCK_D).to(tl.float32))[:, :, None]
            differences += projections[None, :, :] * w
            slopes -= tl.sum(times_sign(w, differences), 0)
        scores -= tl.sum(tl.abs(differences), 0)
    return scores, projections, slopes


@triton.jit
def load_rows(matrix, rows, start, WIDTH: tl.constexpr, BLOCK_D: tl.constexpr):
    """Columns `start` to `start + BLOCK_D` of the given rows, with zeros past the width."""
    columns = start + tl.arange(0, BLOCK_D)[None, :]
    pointers = matrix + rows.to(tl.int64)[:, None] * WIDTH + columns
    if WIDTH % BLOCK_D == 0:
        return tl.load(pointers)
    else:
        return tl.load(pointers, columns < WIDTH, 0.0)


@triton.jit
def rounded(x, BF16: tl.constexpr):
    """In float32, the value that `dot` multiplies."""
    if not BF16:
        return x.to(tl.float32)
    elif INTERPRETED:
        return _round_to_bf16(x)
    else:
        return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def times_sign(x, signed):
    return tl.where(signed > 0, x, tl.where(signed < 0, -x, 0.0))


@triton.jit
def _row_products(a, b, BF16: tl.constexpr):
    return tl.sum(rounded(a, BF16) * rounded(b, BF16), 1)


@triton.jit
def _add_inner_products(a, b, total, BF16: tl.constexpr):
    """`total + a @ b.T`; tensor cores have no use for a single row."""
    if a.shape[0] == 1:
        return total + _row_products(a, b, BF16)[None, :]
    else:
        return dot(a, tl.trans(b), total, BF16)
