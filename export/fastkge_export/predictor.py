"""Ranked answers from an export."""

import logging
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastkge_export.answers import AnswerIndex
from fastkge_export.errors import ExportError
from fastkge_export.folder import SCORES, TOP_K, read_folder
from fastkge_export.session import Provider, Session
from fastkge_export.vocabulary import Vocabulary, checked_ids

Answers = list[dict[str, Any]]
Scores = NDArray[np.float32]
Int64s = NDArray[np.int64]

# A longer batch takes several runs, so that memory does not grow with it.
_QUERIES_AT_ONCE = 256
_SCORES_AT_ONCE = 1 << 27
_MAX_CACHED_BYTES = 1 << 30
_NO_PAIRS = np.empty((0, 2), np.int64)


class Predictor:
    """Serves the folder that `fastkge export` wrote. Threads may share one.

    provider          `auto` takes CUDA where it starts, and `cuda` insists on it
    threads           CPU threads that one call uses; by default one a core
    max_cached_bytes  entity vectors up to this size (by default 1 GiB) are prepared once, now, which takes
                      up to four times as much; a larger table is read in place, and if it is lifted,
                      every run widens it a chunk at a time
    """

    def __init__(
        self,
        folder: str | Path,
        provider: Provider = "auto",
        *,
        threads: int | None = None,
        max_cached_bytes: int | None = None,
    ) -> None:
        self._folder = Path(folder).resolve()
        contents = read_folder(self._folder)
        self.entities, self.relations = contents.entities, contents.relations
        self._entities = Vocabulary("entity", self.entities)
        self._relations = Vocabulary("relation", self.relations)
        self._known = AnswerIndex.from_triples(contents.triples, len(self.relations))
        self._batch = min(_QUERIES_AT_ONCE, max(1, _SCORES_AT_ONCE // len(self.entities)))
        self._threads = threads
        limit = _MAX_CACHED_BYTES if max_cached_bytes is None else max_cached_bytes
        self._cache = contents.cached_bytes <= limit
        if not self._cache and max_cached_bytes is None:
            logging.getLogger(__name__).warning(
                "the entity vectors are too large to cache, which slows calls; if memory allows, pass "
                "max_cached_bytes=%d",
                contents.cached_bytes,
            )
        self._top_k_session = Session(self._folder / TOP_K, provider, threads, self._cache)

    @property
    def provider(self) -> Provider:
        """`cpu` or `cuda`: the one that runs."""
        return self._top_k_session.provider

    def predict(
        self,
        *,
        head: str | None = None,
        relation: str,
        tail: str | None = None,
        top: int = 10,
        keep_known: bool = False,
    ) -> Answers:
        """The best tails of (head, relation, ?) or heads of (?, relation, tail), as `{"entity", "score"}`.

        Answers that stand in the graph are left out. With `keep_known` they stay, and `"known"` marks them.
        """
        heads, tails = None if head is None else [head], None if tail is None else [tail]
        return self.predict_batch(
            heads=heads, relations=[relation], tails=tails, top=top, keep_known=keep_known
        )[0]

    def predict_batch(
        self,
        *,
        heads: Iterable[str] | None = None,
        relations: Iterable[str],
        tails: Iterable[str] | None = None,
        top: int = 10,
        keep_known: bool = False,
    ) -> list[Answers]:
        """`predict` for each of `relations`, with the head or the tail at the same position."""
        given = [labels for labels in (heads, tails) if labels is not None]
        if len(given) != 1:
            raise ExportError("give either a head or a tail; the other is predicted")
        entity_ids, relation_ids = self._entities.ids(given[0]), self._relations.ids(relations)
        if heads is None:
            relation_ids += len(self.relations)
        scores, ids = self._top_k(entity_ids, relation_ids, top, keep_known)
        labels = self.entities
        batch: list[Answers] = [
            [{"entity": labels[id_], "score": score} for id_, score in zip(*row, strict=True) if id_ >= 0]
            for row in zip(ids.tolist(), scores.tolist(), strict=True)
        ]
        if keep_known:
            marks = self._known.holds(entity_ids, relation_ids, ids).tolist()
            for answers, row in zip(batch, marks, strict=True):
                for answer, mark in zip(answers, row, strict=False):
                    answer["known"] = mark
        return batch

    def top_k(
        self, entities: ArrayLike, relations: ArrayLike, top: int = 10, keep_known: bool = False
    ) -> tuple[Scores, Int64s]:
        """Scores and ids, both [B, min(top, N)] and best first, for ids [B]. Relation r + R asks for heads.

        Where answers run out: −inf and −1.
        """
        return self._top_k(*self._checked(entities, relations), top, keep_known)

    def scores(self, entities: ArrayLike, relations: ArrayLike) -> Scores:
        """Logits [B, N] for ids [B]. The first call loads a second graph."""
        entities, relations = self._checked(entities, relations)
        scores = np.empty((len(entities), len(self.entities)), np.float32)
        for part in self._parts(entities, relations):
            (scores[part],) = self._scores_session.run(
                {"entity": entities[part], "relation": relations[part]}
            )
        return scores

    @cached_property
    def _scores_session(self) -> Session:
        return Session(self._folder / SCORES, self.provider, self._threads, self._cache)

    def _checked(self, entities: ArrayLike, relations: ArrayLike) -> tuple[Int64s, Int64s]:
        return (
            checked_ids("entity", entities, len(self.entities)),
            checked_ids("relation", relations, 2 * len(self.relations)),
        )

    def _parts(self, entities: Int64s, relations: Int64s) -> list[slice]:
        if len(entities) != len(relations):
            raise ExportError(
                f"got {len(entities)} entities and {len(relations)} relations: they must pair up"
            )
        return [slice(first, first + self._batch) for first in range(0, len(entities), self._batch)]

    def _top_k(
        self, entities: Int64s, relations: Int64s, top: int, keep_known: bool
    ) -> tuple[Scores, Int64s]:
        if not isinstance(top, int | np.integer) or top < 1:
            raise ExportError(f"top must be an integer of at least 1, not {top!r}")
        shape = len(entities), min(top, len(self.entities))
        scores, ids = np.empty(shape, np.float32), np.empty(shape, np.int64)
        k = np.array(shape[1:], np.int64)
        for part in self._parts(entities, relations):
            known = _NO_PAIRS if keep_known else self._known_pairs(entities[part], relations[part])
            scores[part], ids[part] = self._top_k_session.run(
                {"entity": entities[part], "relation": relations[part], "k": k, "known": known}
            )
        ids[scores == -np.inf] = -1
        return scores, ids

    def _known_pairs(self, entities: Int64s, relations: Int64s) -> Int64s:
        """[K, 2]: a query's position in the batch, and one of its known answers."""
        starts, ends = self._known.ranges(entities, relations)
        counts = ends - starts
        pairs = np.empty((counts.sum(), 2), np.int64)
        pairs[:, 0] = np.arange(len(counts)).repeat(counts)
        pairs[:, 1] = self._known.answers[np.arange(len(pairs)) + (ends - counts.cumsum()).repeat(counts)]
        return pairs
