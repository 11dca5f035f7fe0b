"""Each metric's scores for a chunk of queries, and their gradients by hand.

Terms of the entity alone (margin, bias and L2's −e·e) are left to the caller.
"""

import torch
from torch import Tensor

from fastkge_kernels.score_loss.torch_candidates import Candidates
from fastkge_kernels.scoring import l1_distance
from fastkge_kernels.scoring.torch_backend import projection_terms
from fastkge_kernels.scoring.types import Metric


def similarities(
    metric: Metric, q: Tensor, w: Tensor | None, candidates: Candidates
) -> tuple[Tensor, Tensor | None]:
    """Scores [b, C], and for L2 with normals the projections p = w·e."""
    if metric == "dot":
        return candidates.inner(q), None
    if metric == "l1":
        entities = candidates.table.entities[candidates.first :]
        return l1_distance.distances(q, w, entities, candidates.rows).neg_(), None
    scores = candidates.inner(2 * q, exact=True).sub_(torch.linalg.vecdot(q, q)[:, None])
    if w is None:
        return scores, None
    linear, quadratic = projection_terms(q, w)
    projections = candidates.inner(w)
    return scores.addcmul_(projections, (projections * quadratic).add_(linear)), projections


def add_gradients(
    metric: Metric,
    q: Tensor,
    w: Tensor | None,
    candidates: Candidates,
    projections: Tensor | None,
    grad: Tensor,
    grad_q: Tensor,
    grad_w: Tensor | None,
) -> None:
    """Add the gradients of `(grad * scores).sum()` to `grad_q`, `grad_w` and the candidates' table."""
    table, first = candidates.table, candidates.first
    if metric == "l1":
        totals = grad_q, grad_w, table.grad[first:]
        l1_distance.add_gradients(-grad, q, w, table.entities[first:], candidates.rows, totals)
        return
    if metric == "dot":
        grad_q += candidates.backward(grad, q)
        return
    grad_q.add_(candidates.backward(grad, 2 * q), alpha=2).addcmul_(grad.sum(1, keepdim=True), q, value=-2)
    if w is None or grad_w is None or projections is None:
        return
    # The score holds p (a + b p), where a = −2 q·w and b = 2 − w·w.
    linear, quadratic = projection_terms(q, w)
    weighted = grad * projections
    grad_linear, grad_quadratic = weighted.sum(1, keepdim=True), (weighted * projections).sum(1, keepdim=True)
    grad_w += candidates.backward(weighted.mul_(2 * quadratic).addcmul_(grad, linear), w)
    grad_w.addcmul_(grad_linear, q, value=-2).addcmul_(grad_quadratic, w, value=-2)
    grad_q.addcmul_(grad_linear, w, value=-2)
