"""Filtered ranks of target entities, without the [queries, entities] score matrix."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Backend, Precision, dispatch
from fastkge_kernels.common.checks import check_ids, check_tensor
from fastkge_kernels.ops.rank import chunked, passes, reference
from fastkge_kernels.scoring.entity_rows import EntityRows, check_entities
from fastkge_kernels.scoring.types import KnownAnswers, Queries

_BACKENDS: dict[str, Callable[..., Tensor]] = {
    **{backend: partial(passes.rank, backend) for backend in ("triton", "cpu")},
    "torch": chunked.rank,
    "reference": reference.rank,
}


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
    device = queries.vectors.device
    if query_index is None:
        query_index = torch.arange(queries.vectors.shape[0], device=device)
    check_ids("query_index", query_index, device)
    check_tensor("targets", targets, (query_index.numel(),), device, torch.int64)
    run = dispatch("rank", _BACKENDS, backend, device, precision)
    with torch.no_grad():
        return run(queries, entities, targets, query_index, bias, known, precision)
