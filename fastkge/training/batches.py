"""Batches and negatives, drawn on the device so that a CUDA graph can hold the drawing."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastkge.data import Graph
from fastkge.errors import UserError
from fastkge.settings import Settings
from fastkge.team import ALONE, Team
from fastkge_export.answers import AnswerIndex, both_directions, split_keys
from fastkge_kernels import KnownAnswers


class Batch(NamedTuple):
    heads: Tensor
    relations: Tensor
    tails: Tensor | None
    negatives: Tensor | None
    known: KnownAnswers | None


class Batches:
    """An example is a triple in one direction or, for KvsAll, a distinct query.

    All batches have one size: the last of an epoch is filled up with examples from the first. The members
    of a team draw the same batch and negatives, and each keeps its part.
    """

    def __init__(self, graph: Graph, settings: Settings, device: torch.device, team: Team = ALONE) -> None:
        self._num_entities = len(graph.entities)
        self._one_answer = settings.answers == "one"
        self._answers = None
        if self._one_answer and not settings.mask_known:
            columns = list(both_directions(graph.train, len(graph.relations)).T)
        else:
            index = AnswerIndex.from_triples(graph.train, len(graph.relations))
            rows = (
                both_directions(graph.train, len(graph.relations)).T
                if self._one_answer
                else split_keys(index.keys)
            )
            columns = [*rows, *index.ranges(rows[0], rows[1])]
            self._answers = torch.from_numpy(index.answers).to(device)
        fits = 2 * len(graph.train) < 1 << 31
        self._examples = torch.from_numpy(np.stack(columns, dtype=np.int32 if fits else np.int64)).to(device)

        count = self._examples.shape[1]
        self.size = min(settings.batch_size, count)
        if self.size % team.size:
            raise UserError(f"batch_size ({self.size} here) must be a multiple of the {team.size} processes")
        self._part = team.share(self.size)
        self.per_epoch = -(-count // self.size)
        self._order = torch.zeros(self.per_epoch, self.size, dtype=self._examples.dtype, device=device)
        self._negatives: tuple[int, ...] | None = None
        if settings.candidates != "all" and settings.negatives < self._num_entities:
            shared = settings.candidates == "shared"
            self._negatives = (settings.negatives,) if shared else (self.size, settings.negatives)

    def shuffle(self, seed: int) -> None:
        order = torch.randperm(self._examples.shape[1], generator=torch.Generator().manual_seed(seed))
        for places in self._order.view(-1).split(len(order)):
            places.copy_(order[: len(places)])

    def draw(self, position: Tensor) -> Batch:
        """The batch at `position` [1] of the epoch, with fresh negatives."""
        columns = self._examples.index_select(1, self._order.index_select(0, position)[0, self._part]).long()
        negatives = None
        if self._negatives:
            negatives = torch.randint(self._num_entities, self._negatives, device=position.device)
            negatives = negatives[self._part] if negatives.dim() == 2 else negatives
        known = None if self._answers is None else KnownAnswers(columns[-2], columns[-1], self._answers)
        return Batch(columns[0], columns[1], columns[2] if self._one_answer else None, negatives, known)
