"""Each loss, summed over a chunk of scores [b, C], with its gradient. Both overwrite the scores."""

import math

import torch
from torch import Tensor

from fastkge_kernels.score_loss.problem import Problem
from fastkge_kernels.score_loss.torch_labels import Pairs


def sigmoid_loss(problem: Problem, scores: Tensor, positives: Pairs, masked: Pairs) -> tuple[Tensor, Tensor]:
    floor, confidence = problem.label_floor(), 1 - problem.smoothing
    total = -confidence * scores[positives].sum()
    if floor:
        scores[masked] = 0
        total -= floor * scores.sum()
    scores[masked] = -math.inf
    # softplus(s) = max(s, 0) − log sigmoid(|s|). The stock one calls log1p, many times slower than log.
    scratch = scores.clamp(min=0)
    total += scratch.sum()
    total -= torch.abs(scores, out=scratch).sigmoid_().log_().sum()
    grad = scores.sigmoid_()
    if floor:
        grad -= floor
        grad[masked] = 0
    grad[positives] -= confidence
    return total, grad


def softmax_loss(problem: Problem, scores: Tensor, positives: Pairs, masked: Pairs) -> tuple[Tensor, Tensor]:
    # Weights are taken relative to a negative's, so that only the few positives need adjusting.
    positive_weight, smoothing = 1 / problem.negative_weight(), problem.smoothing
    owners, positive_scores = positives[0], scores[positives]
    counts = torch.bincount(owners, minlength=len(scores))
    positive_sums = scores.new_zeros(len(scores)).index_add_(0, owners, positive_scores)
    positive_shares = (1 - smoothing) / counts.clamp(min=1)
    expected = positive_shares * positive_sums
    if smoothing:
        scores[masked] = 0
        scores[positives] = 0
        negative_counts = scores.shape[1] - counts - torch.bincount(masked[0], minlength=len(scores))
        smooth_shares = smoothing / (negative_counts + positive_weight * counts)
        expected += smooth_shares * (scores.sum(1) + positive_weight * positive_sums)
        positive_shares += positive_weight * smooth_shares
    scores[masked] = -math.inf
    scores[positives] = positive_scores + math.log(positive_weight)
    grad = scores.softmax(1)
    # The largest probability is exp(largest score) / Σ exp, which saves a second pass of exp.
    losses = scores.amax(1) - expected - (grad.amax(1) * positive_weight).log()
    positive_grad = grad[positives] - positive_shares[owners]
    if smoothing:
        grad -= smooth_shares[:, None]
        grad[masked] = 0
    grad[positives] = positive_grad
    unanswered = (counts == 0).nonzero()[:, 0]
    return losses.index_fill_(0, unanswered, 0).sum(), grad.index_fill_(0, unanswered, 0)
