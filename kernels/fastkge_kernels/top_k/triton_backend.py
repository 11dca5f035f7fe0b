"""The best entities by a Triton launch and a small merge for each chunk of entities."""

import torch
from torch import Tensor

from fastkge_kernels.backend import Precision
from fastkge_kernels.entity_rows import Entities, row_chunks, table_shape
from fastkge_kernels.rank.operands import chunk_rows, flatten, multiplied, unflatten
from fastkge_kernels.scoring.types import KnownAnswers, Queries


def top_k(
    queries: Queries,
    entities: Entities,
    k: int,
    bias: Tensor | None,
    known: KnownAnswers | None,
    precision: Precision,
) -> tuple[Tensor, Tensor]:
    vectors = queries.vectors
    if vectors.shape[0] == 0:
        return _allocate(vectors.new_empty(0, k, dtype=torch.int64))
    queries, dtype = multiplied(queries, precision)
    operands = flatten(queries, known)
    bias = None if bias is None else bias.contiguous()
    # No chunk has fewer than k rows but the last, so k keys are kept from the first on.
    step = max(chunk_rows(table_shape(entities)[1]), k)
    best = None
    for first, rows, row_bias in row_chunks(entities, bias, step, vectors.device):
        best = _best_keys(*operands, rows.to(dtype).contiguous(), row_bias, first, k, best)
    found: tuple[Tensor, Tensor] = _unpack(best)
    return found


@torch.library.custom_op("fastkge::top_k_keys", mutates_args=())
def _best_keys(
    tensors: list[Tensor | None],
    metric: str,
    margin: float,
    rows: Tensor,
    bias: Tensor | None,
    first: int,
    k: int,
    best: Tensor | None,
) -> Tensor:
    """The k best keys [B, k], best first, among `best` and `rows`: the entities from `first` on."""
    from fastkge_kernels.top_k.kernels.select import best_keys

    return best_keys(*unflatten(tensors, metric, margin), rows, bias, first, k, best)


@_best_keys.register_fake
def _(
    tensors: list[Tensor],
    metric: str,
    margin: float,
    rows: Tensor,
    bias: Tensor | None,
    first: int,
    k: int,
    best: Tensor | None,
) -> Tensor:
    return rows.new_empty(tensors[0].shape[0], k, dtype=torch.int64)


def _allocate(keys: Tensor) -> tuple[Tensor, Tensor]:
    return keys.new_empty(keys.shape, dtype=torch.float32), keys.new_empty(keys.shape)


@torch.library.custom_op("fastkge::top_k_unpack", mutates_args=())
def _unpack(keys: Tensor) -> tuple[Tensor, Tensor]:
    from fastkge_kernels.top_k.kernels.select import unpack

    scores, ids = _allocate(keys)
    unpack(keys.contiguous(), scores, ids)
    return scores, ids


_unpack.register_fake(_allocate)
