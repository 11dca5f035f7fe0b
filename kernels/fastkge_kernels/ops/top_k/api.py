"""The best entities for each query, without the [queries, entities] score matrix."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Backend, Precision, dispatch
from fastkge_kernels.ops.top_k import chunked, passes, reference
from fastkge_kernels.scoring.entity_rows import EntityRows, check_entities, table_shape
from fastkge_kernels.scoring.types import KnownAnswers, Queries

_BACKENDS: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    **{backend: partial(passes.top_k, backend) for backend in ("triton", "cpu")},
    "torch": chunked.top_k,
    "reference": reference.top_k,
}


def top_k(
    queries: Queries,
    entities: Tensor | EntityRows,
    k: int,
    *,
    bias: Tensor | None = None,
    known: KnownAnswers | None = None,
    backend: Backend = "auto",
    precision: Precision = "fp32",
) -> tuple[Tensor, Tensor]:
    """float32 scores [B, k] and int64 ids [B, k]: best first, ties to the lower id.

    queries   B queries
    entities  [N, d], or rows made on demand
    bias      [N]
    known     answers to leave out

    An entity that scores −inf is left out too. Where fewer than k remain, the rest are −inf and −1.
    NaN scores come first, even those of known answers, so that none goes unseen.
    """
    check_entities(queries, entities, bias, known)
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    missing = max(0, k - table_shape(entities)[0])
    run = dispatch("top_k", _BACKENDS, backend, queries.vectors.device, precision)
    with torch.no_grad():
        scores, ids = run(queries, entities, k - missing, bias, known, precision)
    if missing:
        pad = torch.nn.functional.pad
        return pad(scores, (0, missing), value=-torch.inf), pad(ids, (0, missing), value=-1)
    return scores, ids
