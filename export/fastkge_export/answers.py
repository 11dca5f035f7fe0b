"""The known answers of every query, as three sorted arrays. Training, evaluation and serving share it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32] | NDArray[np.int64]


def both_directions(triples: Ids, num_relations: int) -> Ids:
    """[n, 3] triples as [2n, 3] rows of (entity, relation, answer): (h, r, t), then (t, r + R, h)."""
    rows: Ids = np.concatenate([triples, triples[:, ::-1]])  # type: ignore[assignment]
    rows[len(triples) :, 1] += num_relations
    return rows


def query_keys(entities: Ids, relations: Ids) -> NDArray[np.int64]:
    """One number for each query, ordered by entity and then relation."""
    return entities.astype(np.int64) << 32 | relations


def split_keys(keys: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The entities and relations that `query_keys` packed."""
    return keys >> 32, keys & 0xFFFFFFFF


@dataclass(frozen=True)
class AnswerIndex:
    """Query `keys[i]` has the answers `answers[offsets[i]:offsets[i + 1]]`, ascending and distinct."""

    keys: NDArray[np.int64]
    offsets: NDArray[np.int64]
    answers: NDArray[np.int32]

    @classmethod
    def from_triples(cls, triples: Ids, num_relations: int) -> Self:
        rows = both_directions(triples, num_relations)
        keys, query = np.unique(query_keys(rows[:, 0], rows[:, 1]), return_inverse=True)
        pairs = np.sort(query_keys(query, rows[:, 2]))
        query, answers = split_keys(pairs[np.diff(pairs, prepend=-1) != 0])
        offsets = np.concatenate([[0], np.bincount(query).cumsum()])
        return cls(keys, offsets, answers.astype(np.int32))

    def ranges(self, entities: Ids, relations: Ids) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where each query's answers start and end; the range is empty for a query that has none."""
        keys = query_keys(entities, relations)
        return self.offsets[self.keys.searchsorted(keys)], self.offsets[self.keys.searchsorted(keys, "right")]

    def holds(self, entities: Ids, relations: Ids, candidates: Ids) -> NDArray[np.bool_]:
        """Which of each query's candidates [B, k] are known answers."""
        marks = np.zeros(candidates.shape, bool)
        for row, (start, end) in enumerate(zip(*self.ranges(entities, relations), strict=True)):
            known = self.answers[start:end]
            marks[row] = known.searchsorted(candidates[row], "right") > known.searchsorted(candidates[row])
        return marks
