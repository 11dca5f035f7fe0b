"""The filtered tile of scores that `rank` and `top_k` share, and its shape."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastkge_kernels.common.triton.launch import device_limits
from fastkge_kernels.scoring.triton.known import known_in_range
from fastkge_kernels.scoring.types import KnownAnswers, Queries

_GROUP = tl.constexpr(16)


@triton.jit
def filter_tile(scores, starts, ends, answers, answer_count, query_rows, first, live_columns):
    """`scores` of the entities from `first` on, with −inf past `live_columns` and for known answers.

    A known answer's NaN stays, so that it is reported.
    """
    BLOCK_E: tl.constexpr = scores.shape[1]
    if starts is not None:
        known = known_in_range(starts, ends, answers, answer_count, query_rows, first, BLOCK_E)
        scores = tl.where(known & (scores == scores), float("-inf"), scores)
    return tl.where(tl.arange(0, BLOCK_E)[None, :] < live_columns, scores, float("-inf"))


@triton.jit
def grouped_position(query_tiles, entity_tiles):
    """This program's query tile and entity tile. Neighbours share both kinds, which then stay in L2."""
    program = tl.program_id(0)
    return tl.swizzle2d(program // entity_tiles, program % entity_tiles, query_tiles, entity_tiles, _GROUP)


class TileShape(NamedTuple):
    queries: int
    entities: int
    depth: int
    warps: int
    stages: int


def tile_shape(queries: Queries, tallest: int) -> TileShape:
    batch = len(queries.vectors)
    if queries.metric == "l1":
        return TileShape(16, 32, 16, 4, 2)
    if batch <= 16:
        return TileShape(16, 64, 64, 4, 3)
    hopper = device_limits(queries.vectors.device).capability == 90
    # A distance keeps its operands in registers for their norms, and normals need a second accumulator.
    if queries.metric == "dot" and min(batch, tallest) > 64 and hopper:
        return TileShape(128, 128, 64 if queries.vectors.dtype == torch.bfloat16 else 32, 8, 3)
    return TileShape(64, 64, 32, 4 if hopper and queries.normals is None else 8, 3)


def scoring_arguments(queries: Queries, known: KnownAnswers | None, shape: TileShape) -> dict[str, object]:
    """What both kernels take by keyword."""
    starts, ends, answers = known or (None, None, None)
    return dict(
        vectors=queries.vectors, normals=queries.normals, margin=queries.margin,
        query_count=len(queries.vectors), starts=starts, ends=ends, answers=answers,
        answer_count=0 if known is None else len(answers),
        WIDTH=queries.vectors.shape[1], METRIC=queries.metric, BF16=queries.vectors.dtype == torch.bfloat16,
        BLOCK_Q=shape.queries, BLOCK_E=shape.entities, BLOCK_D=shape.depth,
        num_warps=shape.warps, num_stages=shape.stages,
        # A square fused into a sum across threads leaves each thread its own rounding of a norm.
        enable_fp_fusion=queries.metric != "l2",
    )  # fmt: skip
