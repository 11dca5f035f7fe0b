"""How `rank` and `top_k` hand a table to their kernels: a chunk of entities at a time."""

import torch
from torch import Tensor

from fastkge_kernels.common.backends import Precision, product_dtype
from fastkge_kernels.scoring.entity_rows import Entities, table_shape
from fastkge_kernels.scoring.types import KnownAnswers, Queries

CHUNK_NUMBERS = {"triton": 1 << 25, "cpu": 1 << 21}  # of entity rows that are fetched or converted at once


def chunk_rows(backend: str, width: int) -> int:
    """A whole number of tiles."""
    return max(1, CHUNK_NUMBERS[backend] // width // 128) * 128


def entities_at_once(backend: str, entities: Entities) -> int:
    """The CPU kernels take a table whole if they can read it as it lies."""
    count, width = table_shape(entities)
    ready = isinstance(entities, Tensor) and entities.dtype == torch.float32 and entities.is_contiguous()
    return count if backend == "cpu" and ready else chunk_rows(backend, width)


def operands(
    backend: str, queries: Queries, known: KnownAnswers | None, precision: Precision
) -> tuple[torch.dtype, list[Tensor | None]]:
    """The dtype that the kernels multiply, and the vectors, normals and known answers for all chunks.

    Each row meets many tiles, so on a GPU rounding it once beforehand halves the loads.
    """
    dtype = product_dtype(precision) if backend == "triton" and queries.metric != "l1" else torch.float32
    floats = [None if each is None else each.to(dtype) for each in (queries.vectors, queries.normals)]
    return dtype, [None if each is None else each.contiguous() for each in (*floats, *(known or [None] * 3))]
