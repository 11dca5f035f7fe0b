"""The tiles and the arguments that the forward and backward kernels have in common."""

from typing import Any, NamedTuple

import torch
import triton

from fastkge_kernels.common.triton.launch import device_limits
from fastkge_kernels.ops.score_loss.problem import Problem

SIZES = ["batch", "table_rows", "negative_count", "answer_count"]  # these must not cause recompilation

# A bf16 copy of the table halves the bytes that tiles load. It is made from this many loads a row.
_LOADS_FOR_A_COPY = 16
_SHARED_BYTES_AT_128 = 160 * 1024


class Tiling(NamedTuple):
    query_blocks: int
    column_blocks: int
    arguments: dict[str, Any]


def tiling(problem: Problem) -> Tiling:
    (batch, width), table_rows = problem.vectors.shape, len(problem.entities)
    mode = "all" if problem.negatives is None else "shared" if problem.negatives.ndim == 1 else "own"
    negative_count = problem.candidate_count() - 1
    block_q, block_e, block_d, warps = _tile(problem, mode)
    query_blocks = triton.cdiv(batch, block_q)
    column_blocks = triton.cdiv(problem.candidate_count(), block_e)
    if mode == "shared":
        column_blocks = triton.cdiv(negative_count, block_e) + 1

    tensors = {
        name: None if tensor is None else tensor.contiguous()
        for name, tensor in problem._asdict().items()
        if isinstance(tensor, torch.Tensor | None)
    }
    bf16 = problem.precision == "bf16" and problem.metric != "l1"
    if bf16 and query_blocks * problem.candidate_count() >= _LOADS_FOR_A_COPY * table_rows:
        for name in ("vectors", "entities"):
            tensors[name] = tensors[name].to(torch.bfloat16)
    answer_count = 0 if problem.answers is None else len(problem.answers)
    sizes = dict(zip(SIZES, (batch, table_rows, negative_count, answer_count), strict=True))
    settings = {
        "margin": problem.margin,
        "negative_weight": problem.negative_weight(),
        "confidence": 1 - problem.smoothing,
        "label_floor": problem.label_floor(),
        "WIDTH": width,
        "METRIC": problem.metric,
        "MODE": mode,
        "SOFTMAX": problem.loss == "softmax",
        "BF16": bf16,
        "BLOCK_Q": block_q,
        "BLOCK_E": block_e,
        "BLOCK_D": block_d,
        "num_warps": warps,
        "num_stages": 3 if bf16 else 2,
    }
    return Tiling(query_blocks, column_blocks, tensors | sizes | settings)


def _tile(problem: Problem, mode: str) -> tuple[int, int, int, int]:
    """Queries, entities and columns of d in a tile, and its warps."""
    projected = problem.normals is not None  # a second accumulator, and a third operand to load
    if mode == "own":
        return 1, 32 if projected else 64, 64, 4
    if problem.metric == "l1":
        return 16, 32, 16, 8 if projected else 4
    # The gradients' atomic traffic halves as the side doubles, so take the largest tile that fills the
    # device. Only plain all-entity tiles in bf16 have the registers for a side of 128.
    limits = device_limits(problem.vectors.device)
    lean = mode == "all" and not projected and problem.precision == "bf16"
    for side in (128, 64) if lean and limits.shared_bytes >= _SHARED_BYTES_AT_128 else (64,):
        tiles = triton.cdiv(len(problem.vectors), side) * triton.cdiv(problem.candidate_count(), side)
        if tiles >= limits.multiprocessors and len(problem.vectors) > side // 2:
            # Before sm_90 both operands of a product sit in registers, which takes more warps to hold.
            warps = 4 if side == 64 and limits.capability >= 90 else 8
            return side, side, 16 if projected else 32, warps
    return 32, 32, 32, 4
