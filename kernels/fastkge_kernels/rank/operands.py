"""The arguments of `rank` and `top_k` in the form that their custom operators take."""

from typing import cast

import torch
from torch import Tensor

from fastkge_kernels.backend import Precision, product_dtype
from fastkge_kernels.scoring.types import KnownAnswers, Metric, Queries

Tensors = list[Tensor | None]

_CHUNK_NUMBERS = 1 << 25  # of entity rows fetched or converted for one Triton launch


def chunk_rows(width: int) -> int:
    """How many entities one Triton launch takes: a whole number of tiles."""
    return max(1, _CHUNK_NUMBERS // width // 128) * 128


def multiplied(queries: Queries, precision: Precision) -> tuple[Queries, torch.dtype]:
    """The queries in the dtype that the kernels multiply, and that dtype.

    Each row meets many tiles, so rounding it once beforehand halves the loads.
    """
    vectors, metric, normals, margin = queries
    dtype = torch.float32 if metric == "l1" else product_dtype(precision)
    return Queries(vectors.to(dtype), metric, None if normals is None else normals.to(dtype), margin), dtype


def flatten(queries: Queries, known: KnownAnswers | None) -> tuple[Tensors, str, float]:
    """The tensors, made contiguous once for all chunks of entities, the metric and the margin."""
    tensors = (queries.vectors, queries.normals, *(known or (None, None, None)))
    contiguous = [None if tensor is None else tensor.detach().contiguous() for tensor in tensors]
    return contiguous, queries.metric, float(queries.margin)


def unflatten(tensors: Tensors, metric: str, margin: float) -> tuple[Queries, KnownAnswers | None]:
    vectors, normals, *lists = tensors
    assert vectors is not None
    known = None if lists[0] is None else KnownAnswers(*cast(list[Tensor], lists))
    return Queries(vectors, cast(Metric, metric), normals, margin), known
