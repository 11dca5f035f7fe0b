"""`rank` on a CPU. A target is scored by the same arithmetic as any rival that comes near it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastkge_kernels.common.buffers import empty
from fastkge_kernels.common.cpu.launch import Own, Part, kernel, parts_for, share
from fastkge_kernels.common.cpu.pointers import Pointer, no_ids, whole
from fastkge_kernels.common.cpu.target import LANES
from fastkge_kernels.common.cpu.vectors import bitmask, full, lowest_bit, total, where
from fastkge_kernels.ops.rank.problem import Problem, check_targets
from fastkge_kernels.scoring.cpu.pairs import Asked, asked_of, score_rows
from fastkge_kernels.scoring.cpu.scan import Scan, bracket, scan_of, settle
from fastkge_kernels.scoring.types import Queries

# Known answers score −inf, so real scores are raised to this to stay above them.
_LOWEST = torch.finfo(torch.float32).min


class _Targets(NamedTuple):
    entities: Pointer
    queries: Pointer
    scores: Pointer
    size: int


def allocate(problem: Problem, saving: bool) -> list[Tensor]:
    return []


def forward(problem: Problem, outputs: list[Tensor], saving: bool) -> None:
    if problem.counting:
        scan, parts = scan_of(problem, _LOWEST)
        targets = _Targets(problem.targets, problem.query_index, problem.target_scores, len(problem.targets))
        ahead = empty(parts, targets.size, dtype=torch.float64)
        _count[parts](Own(ahead), targets, scan)
        problem.ranks.add_(ahead.sum(0))
        return
    if problem.first == 0:
        check_targets(problem.targets, problem.query_index, problem.entity_count, len(problem.vectors))
    mine = slice(problem.first, problem.first + len(problem.rows))
    scores = problem.target_scores[mine]
    asked = asked_of(Queries(problem.vectors, problem.metric, problem.normals))
    _score_targets[parts_for(*problem.rows.shape)](
        scores, problem.query_index[mine], len(scores), asked, problem.rows
    )
    scores.add_(problem.margin if problem.bias is None else problem.bias.float() + problem.margin).clamp_(
        min=_LOWEST
    )
    problem.ranks[mine] = torch.where(scores.isnan(), torch.nan, 1.0)


@kernel
def _score_targets(
    part: Part, scores: Pointer, queries: Pointer, count: int, asked: Asked, rows: Pointer
) -> None:
    for target in share(part, count):
        score_rows(scores + target, asked, queries[target], rows + target * asked.width, no_ids(), 1)


@kernel
def _count(part: Part, ahead: Pointer, targets: _Targets, scan: Scan) -> None:
    """A part owns a run of entities, and its own count of those ahead of each target."""
    mine, low, high = share(part, scan.table.size), scan.room.low, scan.room.high
    for target in range(targets.size):
        ahead[target] = 0.0
    for start in range(mine.start, mine.stop, scan.block):
        count, target = min(scan.block, mine.stop - start), 0
        for query in range(scan.asked.batch):
            bracket(scan, query, start, count)
            while target < targets.size and targets.queries[target] == query:
                own, own_row = targets.scores[target], targets.entities[target] - scan.first - start
                better, near = full(0.0), 0.0
                for first in range(0, count, LANES):
                    above = low[whole(first)] > own
                    better += where(above, 1.0, 0.0)
                    mask = bitmask(~(above | (high[whole(first)] < own)))
                    if mask:
                        settle(scan, query, start, first, mask)
                    while mask:
                        row, mask = first + lowest_bit(mask), mask & (mask - 1)
                        if row != own_row and not low[row] < own:
                            near += 1.0 if low[row] > own else 0.5 if low[row] == own else math.nan
                ahead[target] += total(better) + near
                target += 1
