"""Queries and known answers as the flat arguments that a custom operator takes, and back."""

from typing import cast

from torch import Tensor

from fastkge_kernels.scoring.types import KnownAnswers, Metric, Queries

Tensors = list[Tensor | None]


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
