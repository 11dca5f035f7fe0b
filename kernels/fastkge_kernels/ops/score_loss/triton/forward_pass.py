"""The loss, from tiles of scores that never leave the registers."""

import torch
import triton
import triton.language as tl

from fastkge_kernels.common.triton.launch import device_limits, launch
from fastkge_kernels.ops.score_loss.problem import Problem
from fastkge_kernels.ops.score_loss.triton.labels import label_tile
from fastkge_kernels.ops.score_loss.triton.tiling import SIZES, tiling
from fastkge_kernels.scoring.triton.scores import score_tile

_PROGRAMS_A_MULTIPROCESSOR = 8
_LOWEST = tl.constexpr(-3.0e38)  # finite, so that subtracting the maximum of no scores gives no NaN


def partial_losses(problem: Problem, statistics: torch.Tensor) -> torch.Tensor:
    """Terms that add up to the loss. For softmax, also fills `statistics` [4, B] for the backward pass."""
    query_blocks, column_blocks, arguments = tiling(problem)
    batch, device = len(problem.vectors), problem.vectors.device
    programs = _PROGRAMS_A_MULTIPROCESSOR * device_limits(device).multiprocessors
    splits = min(column_blocks, triton.cdiv(programs, max(1, query_blocks)))
    softmax, scale = problem.loss == "softmax", 1 / problem.divisor()
    partials = statistics.new_empty((6, batch, splits) if softmax else (splits, query_blocks))
    launch(
        score_loss_forward, (query_blocks, splits), device,
        partials=partials, column_blocks=column_blocks, scale=scale, **arguments,
    )  # fmt: skip
    if not softmax:
        return partials
    losses = statistics.new_empty(batch)
    launch(
        score_loss_merge, (triton.cdiv(batch, 8),), device,
        partials, statistics, losses, batch, splits, problem.smoothing, scale, BLOCK_Q=8, BLOCK_S=32,
    )  # fmt: skip
    return losses


@triton.jit(do_not_specialize=[*SIZES, "column_blocks"])
def score_loss_forward(
    vectors, normals, entities, bias, targets, negatives, entity_ids, starts, ends, answers, partials,
    batch, table_rows, negative_count, answer_count, column_blocks,
    margin, negative_weight, confidence, label_floor, scale,
    WIDTH: tl.constexpr, METRIC: tl.constexpr, MODE: tl.constexpr, SOFTMAX: tl.constexpr, BF16: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A program owns a block of queries and every `splits`-th block of their candidates.

    It writes its share of the sigmoid loss, or six running softmax terms for each query.
    """
    first_query, split, splits = tl.program_id(0) * BLOCK_Q, tl.program_id(1), tl.num_programs(1)
    total = tl.zeros((BLOCK_Q,), tl.float32)  # of sigmoid losses, or of c exp(s − peak)
    positive_sum, positive_count, weighted_sum, weight_sum = total, total, total, total
    peak = tl.full((BLOCK_Q,), _LOWEST, tl.float32)
    for block in range(split, column_blocks, splits):
        query_rows, rows, _, positive, negative = label_tile(
            targets, negatives, entity_ids, starts, ends, answers,
            batch, table_rows, negative_count, answer_count, first_query, block, MODE, BLOCK_Q, BLOCK_E,
        )  # fmt: skip
        scores = score_tile(
            vectors, normals, entities, bias, query_rows, rows, margin, WIDTH, METRIC, BF16, BLOCK_D
        )
        if SOFTMAX:
            scores = tl.where(positive | negative, scores, _LOWEST)
            # Sums of labels alone would be compiled in a second register layout, which spills.
            live = scores != _LOWEST
            positive &= live
            weights = tl.where(positive, 1.0, tl.where(live, negative_weight, 0.0))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            total = total * tl.exp(peak - new_peak) + tl.sum(weights * tl.exp(scores - new_peak[:, None]), 1)
            peak = new_peak
            positive_sum += tl.sum(tl.where(positive, scores, 0.0), 1)
            positive_count += tl.sum(positive.to(tl.float32), 1)
            weighted_sum += tl.sum(weights * scores, 1)
            weight_sum += tl.sum(weights, 1)
        else:
            labels = tl.where(positive, confidence + label_floor, label_floor)
            losses = tl.maximum(scores, 0.0) - labels * scores + tl.log(1 + tl.exp(-tl.abs(scores)))
            total += tl.sum(tl.where(positive | negative, losses, 0.0), 1)
    if SOFTMAX:
        queries = first_query + tl.arange(0, BLOCK_Q)
        terms = (peak, total, positive_sum, positive_count, weighted_sum, weight_sum)
        for term in tl.static_range(6):
            tl.store(
                partials + (term * batch + queries).to(tl.int64) * splits + split,
                terms[term],
                queries < batch,
            )
    else:
        tl.store(partials + split * tl.num_programs(0) + tl.program_id(0), tl.sum(total) * scale)


@triton.jit(do_not_specialize=["batch", "splits"])
def score_loss_merge(
    partials,
    statistics,
    losses,
    batch,
    splits,
    smoothing,
    scale,
    BLOCK_Q: tl.constexpr,
    BLOCK_S: tl.constexpr,
):
    """A program owns a block of queries, and merges their splits' softmax terms into losses and statistics.

    The statistics (peak, a, b, m) give a candidate's gradient as c (a exp(s − peak) − m) − b y.
    """
    queries = tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    plane = batch.to(tl.int64) * splits
    total = tl.zeros((BLOCK_Q,), tl.float32)
    positive_sum, positive_count, weighted_sum, weight_sum = total, total, total, total
    peak = tl.full((BLOCK_Q,), _LOWEST, tl.float32)
    for first in range(0, splits, BLOCK_S):
        some = first + tl.arange(0, BLOCK_S)[None, :]
        terms = partials + tl.minimum(queries, batch - 1).to(tl.int64)[:, None] * splits + some
        inside = some < splits
        peaks = tl.load(terms, inside, _LOWEST)
        new_peak = tl.maximum(peak, tl.max(peaks, 1))
        totals = tl.load(terms + plane, inside, 0.0) * tl.exp(peaks - new_peak[:, None])
        total = total * tl.exp(peak - new_peak) + tl.sum(totals, 1)
        peak = new_peak
        positive_sum += tl.sum(tl.load(terms + 2 * plane, inside, 0.0), 1)
        positive_count += tl.sum(tl.load(terms + 3 * plane, inside, 0.0), 1)
        weighted_sum += tl.sum(tl.load(terms + 4 * plane, inside, 0.0), 1)
        weight_sum += tl.sum(tl.load(terms + 5 * plane, inside, 0.0), 1)
    answered = (positive_count > 0).to(tl.float32)
    positive_share = (1 - smoothing) / tl.maximum(positive_count, 1.0)
    smooth_share = smoothing / weight_sum
    loss = (peak - positive_share * positive_sum - smooth_share * weighted_sum) + tl.log(total)
    tl.store(losses + queries, answered * loss * scale, queries < batch)
    results = (peak, answered / total, positive_share, answered * smooth_share)
    for index in tl.static_range(4):
        tl.store(statistics + index * batch + queries, results[index], queries < batch)
