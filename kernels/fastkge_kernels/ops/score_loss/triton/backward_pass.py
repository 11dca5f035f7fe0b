"""The gradients: each tile of scores is recomputed, and turned into gradients without being stored."""

import torch
import triton
import triton.language as tl

from fastkge_kernels.common.triton.launch import launch
from fastkge_kernels.common.triton.tiles import dot
from fastkge_kernels.ops.score_loss.problem import Problem
from fastkge_kernels.ops.score_loss.triton.labels import label_tile
from fastkge_kernels.ops.score_loss.triton.tiling import SIZES, tiling
from fastkge_kernels.scoring.triton.scores import load_rows, rounded, score_tile_and_projections, times_sign


def backward(
    problem: Problem, statistics: torch.Tensor, grad_loss: torch.Tensor, gradients: list[torch.Tensor | None]
) -> None:
    """Add to the float32 `gradients` of the problem's four weights."""
    query_blocks, column_blocks, arguments = tiling(problem)
    launch(
        score_loss_backward, (query_blocks * column_blocks,), problem.vectors.device,
        *gradients, grad_loss, statistics.contiguous(), scale=1 / problem.divisor(), **arguments,
    )  # fmt: skip


@triton.jit(do_not_specialize=SIZES)
def score_loss_backward(
    grad_vectors, grad_normals, grad_entities, grad_bias, grad_loss, statistics,
    vectors, normals, entities, bias, targets, negatives, entity_ids, starts, ends, answers,
    batch, table_rows, negative_count, answer_count, margin, negative_weight, confidence, label_floor, scale,
    WIDTH: tl.constexpr, METRIC: tl.constexpr, MODE: tl.constexpr, SOFTMAX: tl.constexpr, BF16: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of scores, and adds to its queries' and entities' gradients by atomics."""
    query_blocks = tl.cdiv(batch, BLOCK_Q)
    first_query, block = tl.program_id(0) % query_blocks * BLOCK_Q, tl.program_id(0) // query_blocks
    query_rows, rows, row_exists, positive, negative = label_tile(
        targets, negatives, entity_ids, starts, ends, answers,
        batch, table_rows, negative_count, answer_count, first_query, block, MODE, BLOCK_Q, BLOCK_E,
    )  # fmt: skip
    scores, projections, slopes = score_tile_and_projections(
        vectors, normals, entities, bias, query_rows, rows, margin, WIDTH, METRIC, BF16, BLOCK_D
    )
    if SOFTMAX:
        own = statistics + query_rows[:, None]
        # The minimum keeps masked scores, which may lie far above the peak, from overflowing.
        probabilities = tl.exp(tl.minimum(scores - tl.load(own), 0.0)) * tl.load(own + batch)
        grad = probabilities - tl.load(own + 3 * batch)
        grad = tl.where(positive, grad - tl.load(own + 2 * batch), grad * negative_weight)
    else:
        decay = tl.exp(-tl.abs(scores))
        grad = tl.where(scores < 0, decay, 1.0) / (1 + decay) - label_floor
        grad = tl.where(positive, grad - confidence, grad)
    grad = tl.where(positive | negative, grad * (tl.load(grad_loss) * scale), 0.0)
    if bias is not None:
        tl.atomic_add(grad_bias + rows, tl.sum(grad, 0), row_exists, sem="relaxed")

    # A distance's gradient is a difference of sums over `grad` and products with it: round both alike.
    grad = rounded(grad, BF16)
    query_sums, entity_sums = tl.sum(grad, 1)[:, None], tl.sum(grad, 0)[:, None]
    if normals is not None:
        grad_projections = grad * slopes
        projection_sums = tl.sum(grad * projections, 1)[:, None]
        square_sums = tl.sum(grad * projections * projections, 1)[:, None]
    query_exists = first_query + tl.arange(0, BLOCK_Q) < batch
    for start in range(0, WIDTH, BLOCK_D):
        q = rounded(load_rows(vectors, query_rows, start, WIDTH, BLOCK_D), BF16)
        e = rounded(load_rows(entities, rows, start, WIDTH, BLOCK_D), BF16)
        if normals is not None:
            w = rounded(load_rows(normals, query_rows, start, WIDTH, BLOCK_D), BF16)
        if METRIC == "l1":
            differences = q[:, None, :] - e[None, :, :]
            if normals is not None:
                differences += projections[:, :, None] * w[:, None, :]
            pulls = times_sign(grad[:, :, None], differences)
            grad_q, grad_e = -tl.sum(pulls, 1), tl.sum(pulls, 0)
            if normals is not None:
                grad_w = -tl.sum(pulls * projections[:, :, None], 1)
        else:
            grad_q, grad_e = _product(grad, e, BF16), _product(tl.trans(grad), q, BF16)
            if METRIC == "l2":
                grad_q, grad_e = 2 * (grad_q - query_sums * q), 2 * (grad_e - entity_sums * e)
                if normals is not None:
                    grad_q -= 2 * projection_sums * w
                    grad_w = -2 * (projection_sums * q + square_sums * w)
        if normals is not None:
            grad_w += _product(grad_projections, e, BF16)
            grad_e += _product(tl.trans(grad_projections), w, BF16)
            _add_rows(grad_normals, query_rows, query_exists, start, grad_w, WIDTH)
        _add_rows(grad_vectors, query_rows, query_exists, start, grad_q, WIDTH)
        _add_rows(grad_entities, rows, row_exists, start, grad_e, WIDTH)


@triton.jit
def _product(a, b, BF16: tl.constexpr):
    """`a @ b`, which for a single query is a weighted sum or an outer product."""
    if a.shape[0] == 1:
        return tl.sum(tl.trans(a) * b, 0)[None, :]
    elif a.shape[1] == 1:
        return a * b
    else:
        return dot(a, b, None, BF16)


@triton.jit
def _add_rows(matrix, rows, exists, start, values, WIDTH: tl.constexpr):
    columns = start + tl.arange(0, values.shape[1])[None, :]
    pointers = matrix + rows.to(tl.int64)[:, None] * WIDTH + columns
    tl.atomic_add(pointers, values, exists[:, None] & (columns < WIDTH), sem="relaxed")
