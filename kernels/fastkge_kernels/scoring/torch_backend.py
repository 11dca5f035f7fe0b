"""Scores in PyTorch, on matrix products where the metric has them, and never through [B, N, d]."""

import torch
from torch import Tensor

from fastkge_kernels.backend import Precision, product_dtype
from fastkge_kernels.onednn import linear
from fastkge_kernels.scoring import l1_distance
from fastkge_kernels.scoring.types import KnownAnswers, Queries


def scores(
    queries: Queries, entities: Tensor, bias: Tensor | None = None, precision: Precision = "fp32"
) -> Tensor:
    """float32 [B, N] scores of `entities` [N, d] with `bias` [N]. Differentiable and exportable.

    Distances ignore `precision`. PyTorch rounds the result of a bf16 product as well as its operands, and
    q·q + e·e − 2 q·e would lose the small distances, which matter most, in that error.
    """
    dtype = product_dtype(precision)
    with torch.autocast(entities.device.type, enabled=False):
        if queries.metric == "dot":
            result = linear(queries.vectors.to(dtype), entities.to(dtype)).float()
        else:
            normals = None if queries.normals is None else queries.normals.float()
            negated_distances = _negated_l2 if queries.metric == "l2" else _negated_l1
            result = negated_distances(queries.vectors.float(), normals, entities.float())
    if bias is not None:
        result = result + bias.float()
    return result + queries.margin if queries.margin else result


def known_pairs(known: KnownAnswers) -> tuple[Tensor, Tensor]:
    """Every known (query, entity) as two int64 vectors, in order. Their length depends on the data."""
    lengths = known.ends - known.starts
    queries = torch.repeat_interleave(lengths)
    shifts = (known.ends - lengths.cumsum(0)).index_select(0, queries)
    places = shifts.add_(torch.arange(len(queries), device=queries.device))
    return queries, known.entities.index_select(0, places).long()


def projection_terms(vectors: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
    """`a` and `b`, both [B, 1], such that −‖q − P e‖² = −‖q − e‖² + p (a + b p), where p = w·e."""
    return -2 * (vectors * normals).sum(1, keepdim=True), 2 - normals.square().sum(1, keepdim=True)


def _negated_l2(vectors: Tensor, normals: Tensor | None, entities: Tensor) -> Tensor:
    result = linear(2 * vectors, entities, -entities.square().sum(1))
    result = result - vectors.square().sum(1, keepdim=True)
    if normals is None:
        return result
    a, b = projection_terms(vectors, normals)
    projections = linear(normals, entities)
    return result + projections * (a + b * projections)


def _negated_l1(vectors: Tensor, normals: Tensor | None, entities: Tensor) -> Tensor:
    if not torch.compiler.is_exporting():
        distances: Tensor = l1_distance.differentiable_distances(vectors, normals, entities)
        return -distances
    # An exported graph has neither our operator nor a loop over the batch: sum a few columns at a time.
    projections = None if normals is None else (normals @ entities.T)[:, None]
    result = vectors.new_zeros(())
    for start in range(0, vectors.shape[1], 8):
        columns = slice(start, start + 8)
        differences = vectors[:, columns, None] - entities[:, columns].T
        if normals is not None and projections is not None:
            differences = differences + projections * normals[:, columns, None]
        result = result - differences.abs().sum(1)
    return result
