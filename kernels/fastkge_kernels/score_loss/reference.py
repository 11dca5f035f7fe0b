"""The loss as its formula reads, on whole matrices of scores, labels and masks."""

import torch
from torch import Tensor
from torch.nn import functional

from fastkge_kernels.score_loss.problem import Problem
from fastkge_kernels.scoring.reference import scores
from fastkge_kernels.scoring.types import Queries


def score_loss(problem: Problem) -> Tensor:
    with torch.autocast(problem.vectors.device.type, torch.bfloat16, enabled=problem.precision == "bf16"):
        logits = _logits(problem)
    positive, masked = _labels(problem)
    smoothing, y = problem.smoothing, positive.to(logits.dtype)
    batch, candidates = max(1, logits.shape[0]), logits.shape[1]
    if problem.loss == "sigmoid":
        labels = (1 - smoothing) * y + min(1 / problem.num_entities, smoothing)
        losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return losses.masked_fill(masked, 0).sum() / (batch * candidates)
    weights = torch.ones_like(logits).masked_fill(masked, 0)
    if problem.negatives is not None and candidates > 1:
        weights[:, 1:] *= problem.num_entities / (candidates - 1)
    losses = (
        (logits + weights.log()).logsumexp(1)
        - (1 - smoothing) * (y * logits).sum(1) / y.sum(1).clamp(min=1)
        - smoothing * (weights * logits).sum(1) / weights.sum(1)
    )
    return (losses * positive.any(1)).sum() / batch


def _logits(problem: Problem) -> Tensor:
    """[B, N], or [B, 1 + X] with the target first."""
    dtype = torch.promote_types(problem.entities.dtype, torch.float32)
    normals = None if problem.normals is None else problem.normals.to(dtype)
    queries = Queries(problem.vectors.to(dtype), problem.metric, normals, problem.margin)
    entities, bias = problem.entities.to(dtype), problem.bias
    if problem.negatives is None or problem.targets is None:
        return scores(queries, entities, bias)
    parts = problem.targets[:, None], problem.negatives
    return torch.cat(
        [scores(queries, entities[rows], None if bias is None else bias[rows]) for rows in parts], 1
    )


def _labels(problem: Problem) -> tuple[Tensor, Tensor]:
    """Which candidates are positive, and which are masked."""
    batch, targets = problem.vectors.shape[0], problem.targets
    columns = torch.arange(problem.candidate_count(), device=problem.vectors.device).expand(batch, -1)
    ids = columns
    if problem.negatives is not None and targets is not None:
        ids = problem.ids_of(torch.cat([targets[:, None], problem.negatives.expand(batch, -1)], 1))
    is_known = torch.zeros_like(ids, dtype=torch.bool)
    if (known := problem.known()) is not None:
        for query, (start, end) in enumerate(zip(known.starts.tolist(), known.ends.tolist(), strict=True)):
            is_known[query] = torch.isin(ids[query], known.entities[start:end])
    if targets is None:
        return is_known, torch.zeros_like(is_known)
    is_target = ids == problem.ids_of(targets)[:, None]
    positive = is_target if problem.negatives is None else columns == 0
    return positive, (is_known | is_target) & ~positive
