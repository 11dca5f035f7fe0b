"""One launch for each pass of `rank`."""

import torch
import triton
from torch import Tensor

from fastkge_kernels.common.triton.launch import launch
from fastkge_kernels.ops.rank.problem import Problem
from fastkge_kernels.ops.rank.triton.count import rank_tiles
from fastkge_kernels.scoring.triton.filtered_tile import scoring_arguments, tile_shape
from fastkge_kernels.scoring.types import Queries, known_answers


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    return []


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    queries = Queries(problem.vectors, problem.metric, problem.normals, problem.margin)
    known = known_answers(problem.starts, problem.ends, problem.answers)
    rows, query_index = problem.rows, problem.query_index
    shape = tile_shape(queries, tallest=128)
    query_tiles = triton.cdiv(len(queries.vectors), shape.queries)
    if problem.counting:
        programs = query_tiles * triton.cdiv(len(rows), shape.entities)
        edges = torch.arange(0, (query_tiles + 1) * shape.queries, shape.queries, device=rows.device)
        target_bounds = torch.searchsorted(query_index, edges)
    else:
        programs = triton.cdiv(len(rows), shape.queries)
        target_bounds = query_index.new_empty(1)  # unread, but None would compile another kernel
    # So would another alignment.
    rows = rows.clone() if rows.data_ptr() % 16 else rows
    launch(
        rank_tiles, (programs,), rows.device,
        rows, problem.bias, problem.targets, query_index, target_bounds, problem.target_scores, problem.ranks,
        int(problem.counting), problem.first, len(rows), problem.entity_count,
        **scoring_arguments(queries, known, shape),
    )  # fmt: skip
