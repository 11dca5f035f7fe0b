"""Which candidates are positive and which are masked, as lists of (query, column): both are rare."""

import torch
from torch import Tensor

from fastkge_kernels.score_loss.problem import Problem
from fastkge_kernels.scoring.torch_backend import known_pairs
from fastkge_kernels.scoring.types import KnownAnswers

Pairs = tuple[Tensor, Tensor]

_TABLE_BYTES = 1 << 22


def positives_and_masked(problem: Problem, queries: slice) -> tuple[Pairs, Pairs]:
    """Distinct pairs for a chunk of queries. With sampled negatives, column 0 is the target."""
    known, negatives = problem.known(queries), problem.negatives
    nothing = (problem.vectors.new_empty(0, dtype=torch.int64),) * 2
    if problem.targets is None:
        return nothing if known is None else known_pairs(known), nothing
    target_ids = problem.ids_of(problem.targets[queries])
    each_query = torch.arange(len(target_ids), device=target_ids.device)
    if negatives is None:
        answers = nothing if known is None else known_pairs(known)
        return (each_query, target_ids), _without_targets(answers, target_ids)
    if negatives.numel() == 0:
        rows, columns = nothing
    elif negatives.ndim == 1:
        rows, columns = _masked_among_shared(problem.ids_of(negatives), target_ids, known)
    else:
        rows, columns = _masked_among_own(problem.ids_of(negatives[queries]), target_ids, known)
    return (each_query, torch.zeros_like(each_query)), (rows, columns + 1)


def _without_targets(answers: Pairs, target_ids: Tensor) -> Pairs:
    return _select(answers, answers[1] != target_ids.index_select(0, answers[0]))


def _select(pairs: Pairs, keep: Tensor) -> Pairs:
    kept = keep.nonzero()[:, 0]
    return pairs[0].index_select(0, kept), pairs[1].index_select(0, kept)


def _masked_among_shared(ids: Tensor, target_ids: Tensor, known: KnownAnswers | None) -> Pairs:
    """Look each answer up among the drawn entities, and expand it to the columns that hold that entity."""
    ordered, columns = ids.sort()
    drawn, repeats = ordered.unique_consecutive(return_counts=True)
    beyond = int(drawn[-1]) + 1
    # An entity's slot is its place in `drawn`, counted from 1, or 0 if it was not drawn.
    slots = ids.new_zeros(beyond + 1, dtype=torch.int32)
    slots[drawn] = torch.arange(1, len(drawn) + 1, dtype=torch.int32, device=ids.device)
    bounds = torch.cat([repeats.new_zeros(2), repeats.cumsum(0)])

    def slots_of(entities: Tensor) -> Tensor:
        return slots.index_select(0, entities.clamp(max=beyond))

    rows, answers = torch.arange(len(target_ids), device=ids.device), target_ids
    if known is not None:
        pairs = known_pairs(known)
        other_rows, others = _without_targets(_select(pairs, slots_of(pairs[1])), target_ids)
        rows, answers = torch.cat([rows, other_rows]), torch.cat([answers, others])
    found = slots_of(answers)
    starts, ends = bounds.index_select(0, found), bounds[1:].index_select(0, found)
    owners, masked_columns = known_pairs(KnownAnswers(starts, ends, columns))
    return rows.index_select(0, owners), masked_columns


def _masked_among_own(ids: Tensor, target_ids: Tensor, known: KnownAnswers | None) -> Pairs:
    """Look each negative up in a table with a flag for each entity, a few queries at a time."""
    masked = ids == target_ids[:, None]
    if known is not None:
        beyond = int(ids.max()) + 1
        step = min(len(ids), max(1, _TABLE_BYTES // beyond))
        flags = masked.new_zeros(step, beyond + 1)
        for first in range(0, len(ids), step):
            some = slice(first, first + step)
            rows, answers = known_pairs(KnownAnswers(known.starts[some], known.ends[some], known.entities))
            places = answers.clamp(max=beyond).add_(rows, alpha=beyond + 1)
            flags.view(-1).index_fill_(0, places, True)
            masked[some] |= flags.gather(1, ids[some])
            flags.view(-1).index_fill_(0, places, False)
    rows, columns = masked.nonzero().unbind(1)
    return rows, columns
