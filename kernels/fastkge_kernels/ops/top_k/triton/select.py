"""Scores and ids packed into keys, and the best keys of each run of entities."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastkge_kernels.common.triton.launch import device_limits, launch
from fastkge_kernels.scoring.triton.filtered_tile import (
    filter_tile,
    grouped_position,
    scoring_arguments,
    tile_shape,
)
from fastkge_kernels.scoring.triton.scores import score_tile
from fastkge_kernels.scoring.types import KnownAnswers, Queries

_MOST_KEPT = 32  # a program keeps this many keys a query in registers
_KEYS_AT_ONCE = 1 << 24  # for a larger k, every key is written, this many at a time

_INT32_MAX = tl.constexpr((1 << 31) - 1)
_LEAST = tl.constexpr(-(1 << 63) + 1)
_GREATEST = tl.constexpr((1 << 63) - 1)


@triton.jit
def _pack(scores, ids):
    bits = scores.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & _INT32_MAX), bits)  # −0 and 0 tie
    ordered = tl.where(scores == scores, ordered, _INT32_MAX)
    return (ordered.to(tl.int64) << 32) | (ids ^ _INT32_MAX).to(tl.int64)


@triton.jit(do_not_specialize=["count"])
def top_k_unpack(keys, scores, ids, count, BLOCK: tl.constexpr):
    """A program owns BLOCK keys."""
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + places, places < count, 0)
    ordered = (key >> 32).to(tl.int32)
    magnitude = tl.abs(ordered).to(tl.float32, bitcast=True)
    score = tl.where(ordered < 0, -magnitude, magnitude)
    tl.store(scores + places, score, places < count)
    tl.store(ids + places, tl.where(score == float("-inf"), -1, ~key & _INT32_MAX), places < count)


@triton.jit
def _keep_best(best, keys):
    """Move each row's greatest key into the place of its least kept one, until none is greater."""
    worst, top = tl.min(best, 1), tl.max(keys, 1)
    while tl.max((top > worst).to(tl.int32)) > 0:
        best = tl.where(best == worst[:, None], tl.maximum(top, worst)[:, None], best)
        worst, top = tl.min(best, 1), tl.max(tl.where(keys < top[:, None], keys, _LEAST), 1)
    return best


@triton.jit(
    do_not_specialize=["first", "row_count", "span", "k", "out_stride", "query_count", "answer_count"]
)
def top_k_tiles(
    rows, bias, out, first, row_count, span, k, out_stride,
    vectors, normals, margin, query_count, starts, ends, answers, answer_count,
    WIDTH: tl.constexpr, METRIC: tl.constexpr, BF16: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_D: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_Q queries by `span` of `rows`, the entities from `first` on.

    It writes each query's k best keys, in no order, or with no SLOTS all of its keys.
    """
    query_tile, run = grouped_position(tl.cdiv(query_count, BLOCK_Q), tl.cdiv(row_count, span))
    asked = query_tile * BLOCK_Q + tl.arange(0, BLOCK_Q)
    query_rows = tl.minimum(asked, query_count - 1)
    out_rows, real = out + asked.to(tl.int64)[:, None] * out_stride, (asked < query_count)[:, None]
    if SLOTS > 0:
        # Empty slots are distinct keys of −inf. Spare slots are never the least, so they stay out of use.
        slots = tl.arange(0, SLOTS)[None, :]
        empty = _pack(tl.full((BLOCK_Q, SLOTS), float("-inf"), tl.float32), slots)
        best = tl.where(slots < k, empty, _GREATEST)

    for start in range(run * span, run * span + tl.minimum(span, row_count - run * span), BLOCK_E):
        columns = start + tl.arange(0, BLOCK_E)
        entity_rows = tl.minimum(columns, row_count - 1)
        scores = score_tile(
            vectors, normals, rows, bias, query_rows, entity_rows, margin, WIDTH, METRIC, BF16, BLOCK_D
        )
        scores = filter_tile(
            scores, starts, ends, answers, answer_count, query_rows, first + start, row_count - start
        )
        keys = _pack(scores, first + columns[None, :])
        if SLOTS > 0:
            best = _keep_best(best, tl.where(scores == float("-inf"), _LEAST, keys))
        else:
            tl.store(out_rows + columns[None, :], keys, real & (columns < row_count)[None, :])
    if SLOTS > 0:
        tl.store(out_rows + run * k + slots, best, real & (slots < k))


def best_keys(
    queries: Queries,
    known: KnownAnswers | None,
    rows: Tensor,
    bias: Tensor | None,
    first: int,
    k: int,
    best: Tensor | None,
) -> Tensor:
    """The greatest keys [B, k] among `best` and those of `rows`."""
    shape = tile_shape(queries, tallest=64)
    batch, kept = len(queries.vectors), k <= _MOST_KEPT
    query_tiles = triton.cdiv(batch, shape.queries)
    step = len(rows) if kept else triton.cdiv(max(k, _KEYS_AT_ONCE // batch), 128) * 128
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        # Few, long runs: the longer a program has looked, the fewer keys displace those it keeps.
        runs = max(1, 2 * device_limits(rows.device).multiprocessors // query_tiles)
        span = triton.cdiv(len(part), runs * shape.entities) * shape.entities
        runs = triton.cdiv(len(part), span)
        keys = rows.new_empty(batch, runs * k if kept else len(part), dtype=torch.int64)
        launch(
            top_k_tiles, (query_tiles * runs,), rows.device,
            part, None if bias is None else bias[start:], keys, first + start, len(part), span, k,
            keys.stride(0), **scoring_arguments(queries, known, shape),
            SLOTS=(16 if k <= 16 else _MOST_KEPT) if kept else 0,
        )  # fmt: skip
        keys = keys if best is None else torch.cat([best, keys], 1)
        best = keys.topk(k).values
    return best


def unpack(keys: Tensor, scores: Tensor, ids: Tensor) -> None:
    block = 512
    launch(
        top_k_unpack,
        (triton.cdiv(keys.numel(), block),),
        keys.device,
        keys,
        scores,
        ids,
        keys.numel(),
        BLOCK=block,
    )
