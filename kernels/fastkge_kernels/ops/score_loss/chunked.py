"""The `torch` backend: the reference's loss on scores from matrix products, a chunk of queries at a time."""

import torch
from torch import Tensor

from fastkge_kernels.common.checks import check_range
from fastkge_kernels.ops.score_loss.problem import Problem
from fastkge_kernels.ops.score_loss.reference import candidate_ids, mean_loss
from fastkge_kernels.scoring import chunked, reference

_LOWEST = -1e30  # stands in for a bias of −inf, whose label of 0 would make a NaN
_PRODUCT_UP_TO = 50  # entities a negative; beyond that, gathering a query's own rows is cheaper


def score_loss(problem: Problem) -> Tensor:
    (batch, width), rows, count = problem.vectors.shape, len(problem.entities), problem.candidate_count()
    if problem.entities.is_cpu and not torch.compiler.is_compiling():
        check_range("targets", problem.targets, rows)
        check_range("negatives", problem.negatives, rows)
    per_query = problem.negatives is not None and problem.negatives.ndim == 2
    gathers = per_query and (problem.metric == "l1" or rows > _PRODUCT_UP_TO * count)

    def share_of_loss(queries: slice) -> Tensor:
        some = problem.select(queries)
        ids, known = candidate_ids(some), some.known()
        if known is None:
            is_known = torch.zeros_like(ids, dtype=torch.bool)
        elif some.negatives is None:
            is_known = chunked.known_between(known, 0, rows)
        else:
            is_known = chunked.known_among(known, ids)
        logits = _logits(some, gathers).clamp(min=_LOWEST)
        return mean_loss(some, logits, ids, is_known) * (len(ids) / max(1, batch))

    numbers_each = count * width if gathers else max(rows, count) if per_query else count
    return torch.stack(chunked.in_chunks(share_of_loss, batch, numbers_each)).sum()


def _logits(problem: Problem, gathers: bool) -> Tensor:
    queries, targets, negatives = problem.queries(), problem.targets, problem.negatives
    if negatives is None or targets is None:
        return chunked.scores(queries, problem.entities, problem.bias, problem.precision)
    if negatives.ndim == 1:
        shared = chunked.scores(queries, *_rows(problem, negatives), problem.precision)
        return torch.cat([_own_scores(problem, targets[:, None]), shared], 1)
    own = torch.cat([targets[:, None], negatives], 1)
    if gathers:
        return _own_scores(problem, own)
    return chunked.scores(queries, problem.entities, problem.bias, problem.precision).gather(1, own)


def _rows(problem: Problem, ids: Tensor) -> tuple[Tensor, Tensor | None]:
    rows = torch.nn.functional.embedding(ids, problem.entities).float()
    return rows, None if problem.bias is None else problem.bias[ids].float()


def _own_scores(problem: Problem, ids: Tensor) -> Tensor:
    normals = None if problem.normals is None else problem.normals.float()
    queries = problem.queries()._replace(vectors=problem.vectors.float(), normals=normals)
    with torch.autocast(ids.device.type, enabled=False):
        return reference.scores(queries, *_rows(problem, ids))
