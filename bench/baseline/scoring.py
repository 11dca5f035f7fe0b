"""Scores as matrix products, and the two losses."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Query(NamedTuple):
    """Without a margin the score is q·e. With one it is margin − ‖q − e + (w·e) w‖², for a unit normal w.

    With `l1` it is margin − ‖q − e‖₁.
    """

    vectors: Tensor
    margin: float | None = None
    normals: Tensor | None = None
    l1: bool = False


def scores(query: Query, table: Tensor, bias: Tensor | None = None) -> Tensor:
    """[B, N]. The bias of a distance is −‖e‖², which the caller may have at hand."""
    q, margin, w, l1 = query
    if margin is None:
        return F.linear(q, table, bias)
    if l1:
        return margin - torch.cdist(q, table, p=1)
    bias = -table.square().sum(1) if bias is None else bias
    found = F.linear(2 * q, table, bias) + (margin - q.square().sum(1, keepdim=True))
    if w is None:
        return found
    along = F.linear(w, table)
    return found + along * (along - 2 * (q * w).sum(1, keepdim=True))


def shared_logits(query: Query, targets: Tensor, negatives: Tensor, bias: Tensor | None) -> Tensor:
    """[B, 1 + X] from the targets' rows [B, d], the negatives' [X, d], and the bias of both [B + X]."""
    q, margin, w, l1 = query
    if w is not None:
        targets = targets - (targets * w).sum(1, keepdim=True) * w
    if margin is None:
        own = (q * targets).sum(1)
    else:
        own = margin - ((q - targets).abs() if l1 else (q - targets).square()).sum(1)
    if bias is not None:
        own, bias = own + bias[: len(q)], bias[len(q) :]
    return torch.cat([own[:, None], scores(query, negatives, bias)], 1)


def sampled_loss(logits: Tensor, masked: Tensor, entities: int, loss: str, smoothing: float) -> Tensor:
    """Of logits [B, 1 + X] with the target first, leaving out the negatives that are `masked` [B, X]."""
    logits, masked = logits.float(), F.pad(masked, (1, 0))
    first = torch.arange(logits.shape[1], device=logits.device) == 0
    if loss == "sigmoid":
        labels = (1 - smoothing) * first + min(1 / entities, smoothing)
        return F.binary_cross_entropy_with_logits(logits, labels.expand_as(logits), (~masked).float())
    weight = entities / (logits.shape[1] - 1)
    shifted = (logits - math.log(weight) * first).masked_fill_(masked, -torch.inf)
    if not smoothing:
        return -shifted.log_softmax(1)[:, 0].mean()
    shares = torch.where(masked, 0, torch.where(first, 1, weight))
    shares *= -smoothing / shares.sum(1, keepdim=True)
    shares[:, 0] += smoothing
    return ((logits * shares).sum(1) - shifted.log_softmax(1)[:, 0]).mean()


class KnownBits(nn.Module):
    """A bit for each (query, entity): 272 MB for FB15k-237, but a lookup is one gather of a fixed shape."""

    bits: Tensor

    def __init__(self, queries: Tensor, answers: Tensor, count: int, entities: int) -> None:
        super().__init__()
        self.stride = 8 * math.ceil(entities / 8)
        places = (queries * self.stride + answers).unique()
        bits = torch.zeros(count * self.stride // 8, dtype=torch.uint8, device=places.device)
        self.register_buffer("bits", bits.index_add_(0, places >> 3, (1 << (places & 7)).byte()))

    def forward(self, queries: Tensor, candidates: Tensor) -> Tensor:
        """[B, X]: is each of the candidates, [X] or [B, X], an answer of its query [B]?"""
        rows = self.bits.view(-1, self.stride // 8).index_select(0, queries)
        found = rows.gather(1, (candidates >> 3).expand(len(queries), -1))
        return (found >> (candidates & 7).byte() & 1).bool()
