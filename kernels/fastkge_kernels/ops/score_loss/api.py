"""The loss of queries against their candidates, without a row of gathered entities for each pair."""

from typing import get_args

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Backend, Precision, dispatch
from fastkge_kernels.common.checks import check_choice, check_tensor
from fastkge_kernels.common.operator import Operator
from fastkge_kernels.ops.score_loss import chunked, reference
from fastkge_kernels.ops.score_loss.problem import Loss, Problem
from fastkge_kernels.scoring.types import KnownAnswers, Queries, check_scoring

_BACKENDS = {
    **Operator(Problem, differentiable=4, reference=chunked.score_loss).on("triton", "cpu"),
    "torch": chunked.score_loss,
    "reference": reference.score_loss,
}


def score_loss(
    queries: Queries,
    entities: Tensor,
    targets: Tensor | None,
    *,
    negatives: Tensor | None = None,
    bias: Tensor | None = None,
    known: KnownAnswers | None = None,
    loss: Loss = "sigmoid",
    smoothing: float = 0.0,
    entity_ids: Tensor | None = None,
    num_entities: int | None = None,
    backend: Backend = "auto",
    precision: Precision = "fp32",
) -> Tensor:
    """The mean loss of B queries against their candidates, as a float32 scalar.

    `entities` is [M, d] and `bias` [M]. `targets` [B] and `negatives` index their rows.

        negatives      targets   candidates               positives       masked
        [X] or [B, X]  [B]       the target, X negatives  the target      negatives that are it, or known
        None           [B]       all N = M entities       the target      the other known answers
        None           None      all N = M entities       known answers   none

    With negatives, `entities` may hold only the rows that a step touches, with repeats. `entity_ids` [M]
    then gives each row's entity, which is what masking compares, and `num_entities` gives N. They default
    to the row index and M.

    With scores s (see `Queries`), y = 1 for positives and 0 otherwise, ε = `smoothing`, and sums over the
    candidates that are not masked:

        sigmoid   Σ (softplus(s) − ((1 − ε) y + min(1/N, ε)) s), over all queries, / (B · candidates a query)
        softmax   log Σ c exp(s) − (1 − ε) Σ y s / Σ y − ε Σ c s / Σ c, for each query, summed, / B

    The weight c is N/X for a sampled negative and 1 otherwise. Masked candidates count in the sigmoid's
    divisor. A query with no positive adds 0 to the softmax loss, and an empty batch gives 0.

    Gradients reach the queries' vectors and normals, `entities` and `bias`.
    """
    check_scoring(queries, entities, bias, known)
    vectors, metric, normals, margin = queries
    starts, ends, answers = (None, None, None) if known is None else known
    count = entities.shape[0] if num_entities is None else num_entities
    problem = Problem(
        vectors, normals, entities, bias, targets, negatives, entity_ids, starts, ends, answers,
        metric, float(margin), loss, float(smoothing), count, precision,
    )  # fmt: skip
    _check(problem)
    mean: Tensor = dispatch("score_loss", _BACKENDS, backend, entities.device, precision)(problem)
    return mean


def _check(problem: Problem) -> None:
    batch, rows, device = problem.vectors.shape[0], problem.entities.shape[0], problem.vectors.device
    check_choice("loss", problem.loss, get_args(Loss))
    if not 0 <= problem.smoothing <= 1:
        raise ValueError(f"smoothing must be between 0 and 1, not {problem.smoothing}")
    if rows < 1 or problem.num_entities < 1:
        raise ValueError("score_loss needs at least one entity")
    check_tensor("targets", problem.targets, (batch,), device, torch.int64)
    check_tensor("entity_ids", problem.entity_ids, (rows,), device, torch.int64)
    negatives = problem.negatives
    if negatives is None:
        if problem.targets is None and problem.answers is None:
            raise ValueError("without targets, `known` must give the positives")
        if problem.entity_ids is not None or problem.num_entities != rows:
            raise ValueError(
                "without negatives, `entities` is the whole table: omit entity_ids and num_entities"
            )
        return
    if problem.targets is None:
        raise ValueError("sampled negatives need targets")
    if negatives.ndim not in (1, 2):
        raise ValueError(f"negatives must be [X] or [B, X], not {list(negatives.shape)}")
    shape = (batch, negatives.shape[1]) if negatives.ndim == 2 else (negatives.shape[0],)
    check_tensor("negatives", negatives, shape, device, torch.int64)
