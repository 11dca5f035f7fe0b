"""The loss as its formula reads, on whole matrices of scores, labels and masks."""

import torch
from torch import Tensor
from torch.nn import functional

from fastkge_kernels.ops.score_loss.problem import Problem
from fastkge_kernels.scoring.reference import scores
from fastkge_kernels.scoring.types import Queries


def score_loss(problem: Problem) -> Tensor:
    with torch.autocast(problem.vectors.device.type, torch.bfloat16, enabled=problem.precision == "bf16"):
        logits = _logits(problem)
    ids = candidate_ids(problem)
    is_known = torch.zeros_like(ids, dtype=torch.bool)
    if (known := problem.known()) is not None:
        for query, (start, end) in enumerate(zip(known.starts.tolist(), known.ends.tolist(), strict=True)):
            is_known[query] = torch.isin(ids[query], known.entities[start:end])
    return mean_loss(problem, logits, ids, is_known)


def mean_loss(problem: Problem, logits: Tensor, ids: Tensor, is_known: Tensor) -> Tensor:
    """From the candidates' scores, their entities, and which of them are known answers."""
    positive, masked = _labels(problem, ids, is_known)
    smoothing, y = problem.smoothing, positive.to(logits.dtype)
    batch, candidates = max(1, logits.shape[0]), logits.shape[1]
    if problem.loss == "sigmoid":
        labels = (1 - smoothing) * y + min(1 / problem.num_entities, smoothing)
        losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return losses.masked_fill(masked, 0).sum() / (batch * candidates)
    weights = torch.ones_like(logits).masked_fill(masked, 0)
    if problem.negatives is not None and candidates > 1:
        weights[:, 1:] *= problem.num_entities / (candidates - 1)
    logits = logits - (logits.detach() + weights.log()).amax(1, keepdim=True)  # changes nothing but rounding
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


def candidate_ids(problem: Problem) -> Tensor:
    """The entity of each logit."""
    batch, targets, negatives = problem.vectors.shape[0], problem.targets, problem.negatives
    if negatives is None or targets is None:
        return torch.arange(problem.num_entities, device=problem.vectors.device).expand(batch, -1)
    return problem.ids_of(torch.cat([targets[:, None], negatives.expand(batch, -1)], 1))


def _labels(problem: Problem, ids: Tensor, is_known: Tensor) -> tuple[Tensor, Tensor]:
    """Which candidates are positive, and which are masked."""
    if problem.targets is None:
        return is_known, torch.zeros_like(is_known)
    is_target = ids == problem.ids_of(problem.targets)[:, None]
    is_first = (torch.arange(ids.shape[1], device=ids.device) == 0).expand_as(ids)
    positive = is_target if problem.negatives is None else is_first
    return positive, (is_known | is_target) & ~positive
