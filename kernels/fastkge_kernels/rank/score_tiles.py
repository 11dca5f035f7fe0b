"""The walk over a [queries, entities] score matrix that `rank` and `top_k` share on the torch backend.

Every tile of a block of queries has one shape, because a matrix library may sum in another order for
another shape, and equal rows would then not tie.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastkge_kernels.backend import Precision
from fastkge_kernels.entity_rows import Entities, rows_at, rows_between, table_shape
from fastkge_kernels.scoring.torch_backend import known_pairs, scores
from fastkge_kernels.scoring.types import KnownAnswers, Queries

ALIGNMENT = 64  # a tile's width is a multiple of this, so that no column falls to a library's edge code

# Queries in a block, scores in a tile, and numbers in a chunk of fetched rows.
_CPU_SIZES = 1024, 1 << 21, 1 << 21
_ACCELERATOR_SIZES = 2048, 1 << 24, 1 << 24


class Tile(NamedTuple):
    block: int
    first: int  # the entity in column 0
    scores: Tensor  # [queries of the block, width]; −inf where filtered out, unless NaN


class ScoreTiles:
    """Tiles of `height` queries by `width` entities.

    Scores below `lowest` are raised to it before filtering. Up to `whole_up_to` scores may come as one tile
    of any width, and `whole` says whether they do.
    """

    def __init__(
        self,
        queries: Queries,
        entities: Entities,
        bias: Tensor | None,
        known: KnownAnswers | None,
        precision: Precision,
        lowest: float | None = None,
        whole_up_to: int = 0,
    ) -> None:
        self._lowest = lowest
        self._queries, self._entities, self._bias, self._precision = queries, entities, bias, precision
        self._device, batch = queries.vectors.device, len(queries.vectors)
        self._count, row_width = table_shape(entities)

        height, cells, fetched = _CPU_SIZES if self._device.type == "cpu" else _ACCELERATOR_SIZES
        self.height = height
        self.blocks = [slice(start, min(start + height, batch)) for start in range(0, batch, height)]
        widest = cells // max(1, min(batch, height))
        if not (isinstance(entities, Tensor) and queries.metric == "dot" and precision == "fp32"):
            widest = min(widest, fetched // row_width)  # a chunk's rows are made or copied
        self.whole = len(self.blocks) == 1 and self._count <= min(widest, whole_up_to // batch)
        # A tile no wider than the table can be a view of it.
        widest = max(1, min(widest, self._count) // ALIGNMENT) * ALIGNMENT
        even = math.ceil(self._count / math.ceil(self._count / widest) / ALIGNMENT) * ALIGNMENT
        self.width = self._count if self.whole else even

        self._known = [] if known is None else [self._known_by_chunk(known, block) for block in self.blocks]

    def __iter__(self) -> Iterator[Tile]:
        """Each entity is live in one tile a block. The last tile overlaps the one before, or is padded."""
        for chunk, start in enumerate(range(0, self._count, self.width)):
            first = max(0, min(start, self._count - self.width))
            rows, bias = self._chunk(first)
            for block in range(len(self.blocks)):
                tile = self._score(block, rows, bias)
                if start > first:
                    tile[:, : start - first] = -math.inf
                if self._count < self.width:
                    tile[:, self._count :] = -math.inf
                if self._known:
                    cells, bounds = self._known[block]
                    known = cells[bounds[chunk] : bounds[chunk + 1]] - first
                    tile.view(-1).index_copy_(0, known, tile.take(known).clamp_(max=-math.inf))
                yield Tile(block, first, tile)

    def score_ids(self, block: int, ids: Tensor) -> Tensor:
        """An unfiltered tile whose first columns are the entities `ids`: one to `width` of them."""
        return self._score(block, *self._padded_rows(ids))

    def _chunk(self, first: int) -> tuple[Tensor, Tensor | None]:
        if self._count < self.width:
            return self._padded_rows(torch.arange(self._count, device=self._device))
        end = first + self.width
        bias = None if self._bias is None else self._bias[first:end]
        return rows_between(self._entities, first, end, self._device), bias

    def _padded_rows(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        ids = torch.cat([ids, ids[-1:].expand(self.width - len(ids))])
        return rows_at(self._entities, ids), None if self._bias is None else self._bias[ids]

    def _score(self, block: int, rows: Tensor, bias: Tensor | None) -> Tensor:
        vectors, metric, normals, margin = self._queries
        span = self.blocks[block]
        queries = Queries(vectors[span], metric, None if normals is None else normals[span], margin)
        tile = scores(queries, rows.contiguous(), bias, self._precision)
        return tile if self._lowest is None else tile.clamp_(min=self._lowest)

    def _known_by_chunk(self, known: KnownAnswers, block: slice) -> tuple[Tensor, list[int]]:
        """`row × width + entity` for the block's known answers by entity, and where each chunk's begin."""
        rows, answers = known_pairs(KnownAnswers(known.starts[block], known.ends[block], known.entities))
        answers, order = answers.sort()
        edges = torch.arange(0, self._count + self.width, self.width, device=self._device)
        bounds = torch.searchsorted(answers, edges.clamp_(max=self._count)).tolist()
        return answers.add_(rows[order], alpha=self.width), bounds
