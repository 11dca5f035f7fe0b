"""A step's gradients: dense, or for the rows that it touched, and averaged over a team."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastkge.models import Model
from fastkge.models.entity_table import without_triton
from fastkge.team import Team
from fastkge.training.batches import Batch
from fastkge_kernels import Gradient, gather


class _Aliases(torch.autograd.Function):
    """The same memory, which a model may change in place as it may not change a leaf."""

    @staticmethod
    def forward(ctx: Any, *leaves: Tensor) -> tuple[Tensor, ...]:
        return tuple(leaf.data for leaf in leaves)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads


def loss_and_gradients(
    model: Model, weights: Mapping[str, Tensor], rounded: dict[str, Tensor], batch: Batch, team: Team
) -> tuple[Tensor, list[Gradient]]:
    """For the team's whole batch, of which `batch` is this member's part. `rounded` weights stand in."""
    touched: dict[Tensor, tuple[Tensor, list[Tensor]]] = {}
    backend = without_triton(model.backend)
    # The CPU's Adam sums rows on its way. Otherwise rows pay only where a table is far larger than a batch.
    all_by_rows = backend == "cpu" and team.size == 1
    entities_by_rows = model.settings.candidates == "shared" and (model.settings.row_updates or team.size > 1)

    def fetch(table: Tensor, ids: Tensor, sizes: list[int]) -> list[Tensor] | None:
        if not (all_by_rows or (entities_by_rows and table is not model.relations)):
            return None
        # Each piece is a leaf, so that autograd need not join their gradients.
        pieces = [
            piece.requires_grad_() for piece in gather(table.detach(), ids, backend=backend).split(sizes)
        ]
        touched[table] = ids, pieces
        return list(_Aliases.apply(*pieces))

    model.stand_ins = rounded
    try:
        loss = model.unchecked_loss(*batch, fetch)
    finally:
        model.stand_ins = {}
    leaves = [
        *weights.values(),
        *rounded.values(),
        *(piece for _, some in touched.values() for piece in some),
    ]
    found = dict(zip(leaves, torch.autograd.grad(loss, leaves, allow_unused=True), strict=True))
    for name, stand_in in rounded.items():  # a subclass may use the weight itself too
        own, other = found[weights[name]], found[stand_in]
        found[weights[name]] = other if own is None else own if other is None else own + other
    loss, dense = loss.detach(), [found[weight] for weight in weights.values()]
    by_rows = {
        table: (ids, [torch.zeros_like(each) if found[each] is None else found[each] for each in some])
        for table, (ids, some) in touched.items()
    }
    if team.size > 1:
        given = [place for place, each in enumerate(dense) if each is not None]
        statistics = list(model.buffers())
        loss, *means = team.average([loss, *(dense[place] for place in given), *statistics])
        for place, mean in zip(given, means, strict=False):
            dense[place] = mean
        for statistic, mean in zip(statistics, means[len(given) :], strict=True):
            statistic.copy_(mean)
        by_rows = {
            table: (team.concatenate(ids), [team.concatenate(torch.cat(rows) / team.size)])
            for table, (ids, rows) in by_rows.items()
        }
    return loss, [
        Gradient(each, *by_rows.get(weight, ())) for each, weight in zip(dense, weights.values(), strict=True)
    ]


def gradient_norm(weights: Sequence[Tensor], gradients: Sequence[Gradient]) -> float:
    norms = []
    for weight, gradient in zip(weights, gradients, strict=True):
        if gradient.dense is None and gradient.ids is not None:  # the table may be far larger than its rows
            distinct, places = gradient.ids.unique(return_inverse=True)
            weight, gradient = weight[: len(distinct)], gradient._replace(ids=places)
        norms.append(torch.linalg.vector_norm(gradient.summed(weight), dtype=torch.float64))
    return float(torch.stack(norms).norm())
