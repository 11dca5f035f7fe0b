"""An entity table that may be too wide to exist whole."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastkge_kernels.common.checks import check_tensor
from fastkge_kernels.scoring.types import KnownAnswers, Queries, check_scoring

MAX_ENTITIES = (1 << 31) - (1 << 16)  # ids are int32 inside a tile, which may overhang the table


class EntityRows(NamedTuple):
    """A `[count, width]` table whose rows are made on demand.

    `fetch` maps int64 ids [M] to rows [M, width]. It is called a bounded chunk at a time, without
    gradients, and must give an id the same row whatever ids come with it.
    """

    count: int  # type: ignore[assignment]  # hides tuple.count
    width: int
    fetch: Callable[[Tensor], Tensor]


Entities = Tensor | EntityRows


def table_shape(entities: Entities) -> tuple[int, int]:
    if isinstance(entities, Tensor):
        return entities.shape[0], entities.shape[1]
    return entities.count, entities.width


def check_entities(
    queries: Queries, entities: Entities, bias: Tensor | None, known: KnownAnswers | None
) -> None:
    """`check_scoring`, for either kind of table."""
    if isinstance(entities, EntityRows):
        entities = queries.vectors.new_empty(1, 1).expand(entities.count, entities.width)
    check_scoring(queries, entities, bias, known)
    if not 1 <= entities.shape[0] <= MAX_ENTITIES:
        raise ValueError(f"there must be 1 to {MAX_ENTITIES:,} entities, not {entities.shape[0]:,}")


def rows_at(entities: Entities, ids: Tensor) -> Tensor:
    if isinstance(entities, Tensor):
        return entities.index_select(0, ids)
    rows = entities.fetch(ids)
    check_tensor("fetched rows", rows, (ids.shape[0], entities.width), ids.device)
    return rows


def rows_between(entities: Entities, first: int, end: int, device: torch.device) -> Tensor:
    if isinstance(entities, Tensor):
        return entities[first:end]
    return rows_at(entities, torch.arange(first, end, device=device))


def firsts(count: int, step: int) -> list[int]:
    """`range(0, count, step)`, which `torch.compile` would compile anew for every count."""
    found: list[int] = []
    while len(found) * step < count:
        found.append(len(found) * step)
    return found


def row_chunks(
    entities: Entities, bias: Tensor | None, size: int, device: torch.device
) -> Iterator[tuple[int, Tensor, Tensor | None]]:
    """The first id, the rows and the bias of each run of `size` entities."""
    count, _ = table_shape(entities)
    for first in range(0, count, size):
        end = min(first + size, count)
        yield first, rows_between(entities, first, end, device), None if bias is None else bias[first:end]
