"""The similarity of one query and one entity in float32, and its gradients, straight from their rows.

Four pairs go together, which shares a row's loads. Each has the same arithmetic, so equal rows tie exactly.
"""

from typing import Any, NamedTuple, get_args

import numpy as np
from torch import Tensor

from fastkge_kernels.common.buffers import empty
from fastkge_kernels.common.cpu.launch import Part, floats, helper, inlined, kernel, parts_for, share
from fastkge_kernels.common.cpu.pointers import Pointer, lanes, no_ids
from fastkge_kernels.common.cpu.rows import dot
from fastkge_kernels.common.cpu.target import LANES
from fastkge_kernels.common.cpu.vectors import Vector, bits_of, from_bits, full, multiply_add, total, where
from fastkge_kernels.scoring.types import Metric, Queries

_METRICS = get_args(Metric)
DOT, L2, L1 = map(_METRICS.index, ("dot", "l2", "l1"))

FEW_QUERIES = 8
"""Up to here, a product's packing of the table would take longer than scoring it pair by pair."""

_CACHED = 1 << 15  # numbers of the rows that are passed over again and again


class Asked(NamedTuple):
    """`Queries`, as kernels take them."""

    vectors: Pointer
    normals: Pointer
    metric: int
    batch: int
    width: int


def asked_of(queries: Queries) -> Asked:
    vectors = floats(queries.vectors)
    return Asked(vectors, floats(queries.normals), _METRICS.index(queries.metric), *vectors.shape)


def cached_rows(width: int) -> int:
    return max(1, _CACHED // width // LANES) * LANES


@inlined
def _four(table: Pointer, rows: Pointer, first: int, count: int, width: int) -> tuple[Pointer, ...]:
    """Rows `first` to `first` + 3 of the list, or of the table without one. Past `count`, the last."""
    a, b, c, d = first, min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)
    if rows:
        a, b, c, d = rows[a], rows[b], rows[c], rows[d]
    return table + a * width, table + b * width, table + c * width, table + d * width


@helper
def score_rows(out: Pointer, asked: Asked, query: int, table: Pointer, rows: Pointer, count: int) -> None:
    """The query's similarity to `count` of the table's `rows`, or to its first ones."""
    width, metric = asked.width, asked.metric
    q, w = asked.vectors + query * width, asked.normals + query * width
    for first in range(0, count, 4):
        a, b, c, d = _four(table, rows, first, count, width)
        s0 = s1 = s2 = s3 = full(0.0)
        if metric == DOT or asked.normals:
            x = w if asked.normals else q
            for at in lanes(width):
                v = x[at]
                x0, x1, x2, x3 = a[at], b[at], c[at], d[at]
                s0, s1 = multiply_add(v, x0, s0), multiply_add(v, x1, s1)
                s2, s3 = multiply_add(v, x2, s2), multiply_add(v, x3, s3)
        if metric != DOT:
            p0, p1, p2, p3 = total(s0), total(s1), total(s2), total(s3)
            s0 = s1 = s2 = s3 = full(0.0)
            for at in lanes(width):
                v = q[at]
                x0, x1, x2, x3 = v - a[at], v - b[at], v - c[at], v - d[at]
                if asked.normals:
                    v = w[at]
                    x0, x1 = multiply_add(v, p0, x0), multiply_add(v, p1, x1)
                    x2, x3 = multiply_add(v, p2, x2), multiply_add(v, p3, x3)
                if metric == L1:
                    s0, s1, s2, s3 = s0 - abs(x0), s1 - abs(x1), s2 - abs(x2), s3 - abs(x3)
                else:
                    s0, s1 = multiply_add(-x0, x0, s0), multiply_add(-x1, x1, s1)
                    s2, s3 = multiply_add(-x2, x2, s2), multiply_add(-x3, x3, s3)
        # From the last, so that a repeat is overwritten.
        out[min(first + 3, count - 1)], out[min(first + 2, count - 1)] = total(s3), total(s2)
        out[min(first + 1, count - 1)], out[first] = total(s1), total(s0)


@kernel
def _score_all(part: Part, out: Pointer, asked: Asked, table: Pointer, count: int, block: int) -> None:
    mine = share(part, count)
    for first in range(mine.start, mine.stop, block):
        for query in range(asked.batch):
            rows = table + first * asked.width
            score_rows(
                out + (query * count + first), asked, query, rows, no_ids(), min(block, mine.stop - first)
            )


def pair_scores(queries: Queries, table: Tensor, out: Tensor | None = None) -> Tensor:
    """[B, N] similarities, without margin or bias."""
    asked, count = asked_of(queries), len(table)
    out = empty(asked.batch, count) if out is None else out
    parts = parts_for(count, asked.batch * asked.width)
    _score_all[parts](out, asked, floats(table), count, cached_rows(asked.width))
    return out


@inlined
def _slope(difference: Vector, factor: Any, metric: int) -> Vector:
    """`factor` times the derivative of a distance's term."""
    if metric == L2:
        return difference * (factor + factor)
    return where(
        difference != 0.0, from_bits(bits_of(full(factor)) ^ (bits_of(difference) & 0x80000000)), 0.0
    )


class Partners(NamedTuple):
    """The other sides of `size` pairs, and the gradient of each pair's score."""

    table: Pointer
    rows: Pointer  # without them, the table's first
    size: int
    factors: Pointer
    step: int  # from one factor to the next
    scale: float


@helper
def add_gradient(
    out: Pointer, d_normal: Pointer, own: Pointer, normals: Pointer, asked: Asked, partners: Partners
) -> None:
    """Add the gradient of the row `own`, summed over its pairs.

    With normals, a query has `d_normal` and `normals` is its own. An entity has none, and `normals` lies as
    its partners' table does. Without normals, every metric is symmetric.
    """
    width, metric, (table, rows, count, factors, step, scale) = asked.width, asked.metric, partners
    for pair in range(count if asked.normals else 0):
        start, g = (rows[pair] if rows else pair) * width, np.float32(factors[pair * step] * scale)
        q, w, e = (own, normals, table + start) if d_normal else (table + start, normals + start, own)
        along, sums = dot(w, e, width), full(0.0)
        for at in lanes(width):
            sums += _slope(q[at] - e[at] + w[at] * along, g, metric) * w[at]
        across = total(sums)
        for at in lanes(width):
            slope = _slope(q[at] - e[at] + w[at] * along, g, metric)
            if d_normal:
                out[at] -= slope
                d_normal[at] -= slope * along + e[at] * across
            else:
                out[at] += slope - w[at] * across
    for first in range(0, 0 if asked.normals else count, 4):
        a, b, c, d = _four(table, rows, first, count, width)
        g0 = np.float32(factors[first * step] * scale)
        g1 = np.float32(factors[(first + 1) * step] * scale if first + 1 < count else 0.0)
        g2 = np.float32(factors[(first + 2) * step] * scale if first + 2 < count else 0.0)
        g3 = np.float32(factors[(first + 3) * step] * scale if first + 3 < count else 0.0)
        for at in lanes(width):
            x0, x1, x2, x3, sums = a[at], b[at], c[at], d[at], out[at]
            if metric == DOT:
                out[at] = sums + x0 * g0 + x1 * g1 + x2 * g2 + x3 * g3
            else:
                v = own[at]
                sums += _slope(x0 - v, g0, metric) + _slope(x1 - v, g1, metric)
                out[at] = sums + (_slope(x2 - v, g2, metric) + _slope(x3 - v, g3, metric))
