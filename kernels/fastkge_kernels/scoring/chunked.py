"""The `torch` backend's scores and known answers: stock calls of fixed shapes, never [B, N, d] at once."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fastkge_kernels.common.backends import Precision, product_dtype
from fastkge_kernels.scoring import reference
from fastkge_kernels.scoring.entity_rows import Entities, firsts, rows_at, table_shape
from fastkge_kernels.scoring.types import KnownAnswers, Queries

CHUNK_NUMBERS = 1 << 24  # in the largest temporary
_ALIGNMENT = 64  # a tile's sides are multiples of this, so that no cell falls to a library's edge code
_MOST_QUERIES = 1024  # in a tile


def in_chunks(function: Callable[[slice], Tensor], count: int, numbers_each: int) -> list[Tensor]:
    """`function` of each run of `count` queries. With several, the backward pass computes them anew."""
    step = max(1, CHUNK_NUMBERS // max(1, numbers_each))
    if count <= step:
        return [function(slice(None))]
    runs = [slice(first, first + step) for first in firsts(count, step)]
    return [checkpoint(function, run, use_reentrant=False, preserve_rng_state=False) for run in runs]


def scores(queries: Queries, entities: Tensor, bias: Tensor | None, precision: Precision) -> Tensor:
    """float32 [B, N].

    Distances ignore `precision`. PyTorch rounds the result of a bf16 product as well as its operands, and
    q·q + e·e − 2 q·e would lose the small distances, which matter most, in that error.
    """
    vectors, metric, normals, margin = queries
    dtype = product_dtype(precision) if metric == "dot" else torch.float32
    q, e, w = vectors.to(dtype), entities.to(dtype), None if normals is None else normals.float()
    with torch.autocast(entities.device.type, enabled=False):
        if metric == "dot":
            found = F.linear(q, e).float()
        elif metric == "l1":
            asked = Queries(q, metric, w)
            found = torch.cat(
                in_chunks(lambda run: reference.scores(asked.select(run), e), len(q), e.numel())
            )
        else:
            found = F.linear(2 * q, e, -e.square().sum(1)) - q.square().sum(1, keepdim=True)
            if w is not None:
                p = F.linear(w, e)
                found = found + p * (p * (2 - w.square().sum(1, True)) - 2 * (q * w).sum(1, True))
    found = found if bias is None else found + bias.float()
    return found + margin if margin else found


def _first_not_below(known: KnownAnswers, ids: Tensor) -> Tensor:
    """For `ids` [B, X], where each would stand among its query's answers: a binary search of fixed length."""
    place, ends, count = known.starts[:, None].expand_as(ids), known.ends[:, None], len(known.entities)
    for bit in reversed(range(count.bit_length())):
        ahead = place + (1 << bit)
        place = torch.where(
            (ahead <= ends) & (known.entities[ahead.clamp(max=count) - 1] < ids), ahead, place
        )
    return place


def known_among(known: KnownAnswers, ids: Tensor) -> Tensor:
    """[B, X] bool: is each of `ids` [B, X] a known answer of its query?"""
    if not len(known.entities):
        return torch.zeros_like(ids, dtype=torch.bool)
    place = _first_not_below(known, ids)
    return (place < known.ends[:, None]) & (known.entities[place.clamp(max=len(known.entities) - 1)] == ids)


def known_between(known: KnownAnswers, first: int, count: int) -> Tensor:
    """`known_among` for the `count` entities from `first` on, which are at most as many answers in a row."""
    flags = known.starts.new_zeros(len(known.starts), count + 1, dtype=torch.bool)
    if len(known.entities):
        start = _first_not_below(known, torch.full_like(known.starts[:, None], first))
        places = start + torch.arange(count, device=start.device)
        columns = known.entities[places.clamp(max=len(known.entities) - 1)].long() - first
        flags.scatter_(1, torch.where(places < known.ends[:, None], columns.clamp(0, count), count), True)
    return flags[:, :count]


class Tiles:
    """Scores in tiles of one shape. A library may sum another in another order, and equal rows must tie."""

    def __init__(
        self, queries: Queries, entities: Entities, bias: Tensor | None, precision: Precision, count: int
    ):
        self._queries, self._entities, self._bias, self._precision = queries, entities, bias, precision
        self._entity_count, row_width = table_shape(entities)
        tallest = _aligned(min(_MOST_QUERIES, CHUNK_NUMBERS // _MOST_QUERIES))
        self.height = _ALIGNMENT if count <= _ALIGNMENT else tallest
        widest = min(self._entity_count, CHUNK_NUMBERS // max(_MOST_QUERIES, row_width))
        self.width = max(self.height, _aligned(widest))
        self.runs = [slice(first, first + self.height) for first in firsts(count, self.height)]

    def fetch(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """The rows and bias of one to `width` entities, padded to `width`."""
        ids = _padded(ids, self.width)
        return rows_at(self._entities, ids), None if self._bias is None else self._bias[ids]

    def chunks(self) -> Iterator[tuple[int, Tensor, tuple[Tensor, Tensor | None]]]:
        """The first id, the ids, and what `fetch` gives, for each run of entities."""
        for first in range(0, self._entity_count, self.width):
            end = min(first + self.width, self._entity_count)
            ids = torch.arange(first, end, device=self._queries.vectors.device)
            yield first, ids, self.fetch(ids)

    def score(self, asked: Tensor, fetched: tuple[Tensor, Tensor | None]) -> Tensor:
        """[queries asked, width]"""
        queries = self._queries.select(_padded(asked, self.height))
        return scores(queries, *fetched, self._precision)[: len(asked)]


def _aligned(count: int) -> int:
    return max(1, -(-count // _ALIGNMENT)) * _ALIGNMENT


def _padded(ids: Tensor, count: int) -> Tensor:
    return torch.cat([ids, ids[-1:].expand(count - len(ids))])
