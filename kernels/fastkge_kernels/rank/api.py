"""Filtered ranks of target entities, without the [queries, entities] score matrix."""

import torch
from torch import Tensor

from fastkge_kernels.backend import Backend, Precision, product_dtype, resolve_backend
from fastkge_kernels.entity_rows import EntityRows, check_entities
from fastkge_kernels.rank import reference, torch_backend, triton_backend
from fastkge_kernels.scoring.types import KnownAnswers, Queries, check_tensor

_BACKENDS = {"reference": reference.rank, "torch": torch_backend.rank, "triton": triton_backend.rank}


def rank(
    queries: Queries,
    entities: Tensor | EntityRows,
    targets: Tensor,
    *,
    query_index: Tensor | None = None,
    bias: Tensor | None = None,
    known: KnownAnswers | None = None,
    backend: Backend = "auto",
    precision: Precision = "fp32",
) -> Tensor:
    """`1 + better + ties / 2` among the entities that are neither the target nor known answers.

    queries      Q queries
    entities     [N, d], or rows made on demand
    targets      int64 [T]
    query_index  int64 [T], ascending: the query of each target. By default T = Q, one target a query.
    bias         [N]
    known        one range of answers a query, with or without its targets

    Returns float64 [T]. A rank is NaN if any score of its query is.
    """
    check_entities(queries, entities, bias, known)
    product_dtype(precision)
    device = queries.vectors.device
    if query_index is None:
        query_index = torch.arange(queries.vectors.shape[0], device=device)
    check_tensor("query_index", query_index, (query_index.numel(),), device, torch.int64)
    check_tensor("targets", targets, (query_index.numel(),), device, torch.int64)
    run = _BACKENDS[resolve_backend(backend, device)]
    with torch.no_grad():
        return run(queries, entities, targets, query_index, bias, known, precision)
