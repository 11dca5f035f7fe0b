"""The records that every scoring operation takes, and their checks."""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from fastkge_kernels.common.checks import check_choice, check_ids, check_tensor

Metric = Literal["dot", "l2", "l1"]


class Queries(NamedTuple):
    """A batch of queries, and how they score an entity `e`.

        dot   margin + bias[e] + q·e
        l2    margin + bias[e] − ‖q − P e‖²
        l1    margin + bias[e] − ‖q − P e‖₁

    `P e = e − (w·e) w`, where `w` is the query's normal, of any length. Without normals, `P e = e`.
    """

    vectors: Tensor  # [B, d]
    metric: Metric = "dot"
    normals: Tensor | None = None  # [B, d]; distances only
    margin: float = 0.0

    def select(self, rows: slice | Tensor) -> "Queries":
        normals = None if self.normals is None else self.normals[rows]
        return Queries(self.vectors[rows], self.metric, normals, self.margin)


class KnownAnswers(NamedTuple):
    """Query i's answers are `entities[starts[i]:ends[i]]`: ascending, distinct, and perhaps none."""

    starts: Tensor  # [B] int64
    ends: Tensor  # [B] int64
    entities: Tensor  # [nnz] int32 or int64, usually the whole graph's index

    def select(self, rows: slice | Tensor) -> "KnownAnswers":
        return KnownAnswers(self.starts[rows], self.ends[rows], self.entities)


def check_scoring(
    queries: Queries, entities: Tensor, bias: Tensor | None, known: KnownAnswers | None = None
) -> None:
    """Raise `ValueError` unless the shapes, dtypes and devices agree. Reads no values."""
    vectors, metric, normals, _ = queries
    check_choice("metric", metric, get_args(Metric))
    if normals is not None and metric == "dot":
        raise ValueError("normals need the l2 or l1 metric")
    if vectors.ndim != 2 or entities.ndim != 2 or vectors.shape[1] == 0:
        shapes = f"{list(vectors.shape)} and {list(entities.shape)}"
        raise ValueError(f"query vectors must be [B, d] and entities [N, d] with d > 0, not {shapes}")
    (batch, width), count, device = vectors.shape, entities.shape[0], vectors.device
    check_tensor("query vectors", vectors, (batch, width), device)
    check_tensor("normals", normals, (batch, width), device)
    check_tensor("entities", entities, (count, width), device)
    check_tensor("bias", bias, (count,), device)
    if known is not None:
        check_tensor("known.starts", known.starts, (batch,), device, torch.int64)
        check_tensor("known.ends", known.ends, (batch,), device, torch.int64)
        check_ids("known.entities", known.entities, device, torch.int32, torch.int64)


def known_answers(starts: Tensor | None, ends: Tensor | None, answers: Tensor | None) -> KnownAnswers | None:
    """The record, from the three fields in which a problem holds it."""
    return None if starts is None or ends is None or answers is None else KnownAnswers(starts, ends, answers)
