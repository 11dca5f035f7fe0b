"""Filtered ranking of a split's triples in both directions, and the metrics of the ranks."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastkge.data import Graph
from fastkge.errors import UserError
from fastkge.models import Model
from fastkge.team import ALONE, Team
from fastkge_export.answers import AnswerIndex, Ids, both_directions, query_keys, split_keys
from fastkge_kernels import KnownAnswers, Queries, rank

Ranks = NDArray[np.float64]
Metrics = dict[str, float]

# Queries ranked in one call, and so in one pass over a lifted table.
_BLOCK = 32_768
# SDFormer makes about 20,000 features a query: on a CPU they should stay in the cache.
_ENCODED_AT_ONCE = {"cpu": 256, "cuda": 8192}

_indexes: dict[int, AnswerIndex] = {}


def known_answers(graph: Graph) -> AnswerIndex:
    """The answers in train, valid and test, indexed once for as long as the graph lives."""
    if id(graph) not in _indexes:
        triples = np.concatenate([graph.train, graph.valid, graph.test])
        _indexes[id(graph)] = AnswerIndex.from_triples(triples, len(graph.relations))
        weakref.finalize(graph, _indexes.pop, id(graph))
    return _indexes[id(graph)]


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """No dropout, running statistics, float32 accuracy and no gradients."""
    training = model.training
    try:
        if training:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        if training:
            model.train()


def encode_in_batches(model: Model, entities: Tensor, relations: Tensor) -> Queries:
    size = _ENCODED_AT_ONCE.get(model.device.type, 256)
    parts = [model.queries(*ids) for ids in zip(entities.split(size), relations.split(size), strict=True)]
    if len(parts) == 1:
        return parts[0]
    normals = [part.normals for part in parts if part.normals is not None]
    vectors = torch.cat([part.vectors for part in parts])
    return parts[0]._replace(vectors=vectors, normals=torch.cat(normals) if normals else None)


class _Block(NamedTuple):
    entities: Tensor  # [Q], with `relations` the distinct queries
    relations: Tensor
    starts: Tensor  # [Q], with `ends` the range of each query's known answers
    ends: Tensor
    targets: Tensor  # [T]
    query_index: Tensor  # [T], ascending


class RankingTask:
    """The queries of some triples, shared out to a team, and grouped so that each is scored once."""

    def __init__(self, triples: Ids, graph: Graph, device: torch.device, team: Team = ALONE) -> None:
        index = known_answers(graph)
        rows = both_directions(triples, len(graph.relations))
        keys = query_keys(rows[:, 0], rows[:, 1])
        self._team, self._count = team, len(keys)
        self._order = keys.argsort()[team.share(len(keys))]
        self._answers = torch.from_numpy(index.answers).to(device)
        self._blocks = []
        distinct, query_index = np.unique(keys[self._order], return_inverse=True)
        for first in range(0, len(distinct), _BLOCK):
            queries = split_keys(distinct[first : first + _BLOCK])
            span = slice(*query_index.searchsorted([first, first + _BLOCK]))
            arrays = *queries, *index.ranges(*queries), rows[self._order[span], 2], query_index[span] - first
            self._blocks.append(
                _Block(*(torch.from_numpy(array).to(device, torch.int64) for array in arrays))
            )

    def ranks(self, model: Model) -> Ranks:
        """[2n] ranks: of each triple's tail, then of each triple's head. A tie takes the mean rank."""
        with evaluating(model):
            found = [
                rank(
                    encode_in_batches(model, block.entities, block.relations),
                    model.candidates(),
                    block.targets,
                    query_index=block.query_index,
                    bias=model.bias,
                    known=KnownAnswers(block.starts, block.ends, self._answers),
                    backend=model.backend,
                )
                for block in self._blocks
            ]
        ranks = np.zeros(self._count)
        if found:
            ranks[self._order] = torch.cat(found).cpu().numpy()
        self._team.add_up(torch.from_numpy(ranks))
        if failed := np.isnan(ranks).sum():
            raise UserError(f"the model gives NaN scores for {failed} of {len(ranks)} queries")
        return ranks


def rank_metrics(ranks: Ranks) -> Metrics:
    hits = {f"hits@{k}": float((ranks <= k).mean()) for k in (1, 3, 10)}
    return {"mrr": float((1 / ranks).mean()), "mr": float(ranks.mean()), **hits, "queries": len(ranks)}
