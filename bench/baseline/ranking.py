"""Filtered ranks and top-k from the matrix product of a batch of queries with the whole table."""

from collections.abc import Callable

import torch
from torch import Tensor

from bench.baseline.models import Model, TransE, TransH
from bench.baseline.scoring import scores
from bench.baseline.training import both_ways

Cells = tuple[Tensor, Tensor]
"""Rows and columns of a score matrix."""


def batch_size(ids: Tensor) -> int:
    """Queries scored at once. On a CPU their scores should stay near the cache."""
    return 8192 if ids.is_cuda else 256


def cells(starts: Tensor, ends: Tensor, answers: Tensor) -> Cells:
    """Row i with each of `answers[starts[i]:ends[i]]`."""
    counts = ends - starts
    rows = torch.repeat_interleave(counts)
    return rows, answers[torch.arange(len(rows), device=rows.device) + (ends - counts.cumsum(0))[rows]].long()


def count_ranks(found: Tensor, own: Tensor) -> Tensor:
    """A tie counts half. Overwrites `found`: summing signs in place beats summing two comparisons."""
    return 1 + (found.sub_(own).sign_().sum(1) + found.shape[1]) / 2


def ranks(
    found: Tensor, targets: Tensor, known: Cells, count: Callable[[Tensor, Tensor], Tensor] = count_ranks
) -> Tensor:
    own = found.gather(1, targets[:, None])
    found[known] = -torch.inf
    return count(found.scatter_(1, targets[:, None], -torch.inf), own)


def top_k(found: Tensor, k: int, known: Cells) -> tuple[Tensor, Tensor]:
    found[known] = -torch.inf
    return found.topk(k)


class Filter:
    """The answers of every query, from all of a graph's triples."""

    def __init__(self, triples: Tensor, relations: int) -> None:
        self.relations = relations
        heads, kinds, answers = both_ways(triples, relations)
        self.keys, order = (heads * 2 * relations + kinds).sort()
        self.answers = answers[order]

    def __call__(self, heads: Tensor, kinds: Tensor) -> Cells:
        keys = heads * 2 * self.relations + kinds
        starts, ends = (torch.searchsorted(self.keys, keys, right=right) for right in (False, True))
        return cells(starts, ends, self.answers)


def _candidates(model: Model) -> tuple[Tensor, Tensor | None]:
    """The table and its bias, which all batches share."""
    table = model.table()
    squared = isinstance(model, TransE | TransH) and model.recipe.distance == "l2"
    return table, -table.square().sum(1) if squared else model.bias


class Evaluator:
    """Batches and their filters are prepared once. A call gives [2n] ranks: of tails, then of heads."""

    def __init__(self, model: Model, triples: Tensor, known: Filter, *, compiled: bool) -> None:
        self.model = model.eval()
        batches = both_ways(triples, known.relations).split(batch_size(triples), 1)
        self.batches = [(batch, known(batch[0], batch[1])) for batch in batches]
        # The product is a library call either way: what a compiler can fuse is the counting.
        self.count = torch.compile(count_ranks, dynamic=False) if compiled else count_ranks

    @torch.no_grad()
    def __call__(self) -> Tensor:
        model, found = self.model, []
        table, bias = _candidates(model)
        for (heads, kinds, tails), known in self.batches:
            query = model.encode(table[heads], model.relations(kinds))
            found.append(ranks(scores(query, table, bias), tails, known, self.count))
        return torch.cat(found).cpu()


class Server:
    """Top-k answers. A lifted table is widened once and kept, which spends memory to save time."""

    def __init__(self, model: Model, known: Filter) -> None:
        self.model, self.known = model.eval().requires_grad_(False), known
        self.table, self.bias = _candidates(model)

    @torch.inference_mode()
    def __call__(self, heads: Tensor, kinds: Tensor, k: int) -> tuple[Tensor, Tensor]:
        heads, kinds = heads.to(self.table.device), kinds.to(self.table.device)
        query = self.model.encode(self.table[heads], self.model.relations(kinds))
        best, ids = top_k(scores(query, self.table, self.bias), k, self.known(heads, kinds))
        return best.cpu(), ids.cpu()
