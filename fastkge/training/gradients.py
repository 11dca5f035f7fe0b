"""A step's gradients: dense, or only for the rows that it touched, and averaged over a team."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastkge.models import Model
from fastkge.team import Team
from fastkge.training.batches import Batch
from fastkge_kernels.row_adam.torch_backend import sum_repeats


class RowGradient(NamedTuple):
    ids: Tensor  # [M], with repeats
    values: Tensor  # [M, ...]


Gradient = Tensor | RowGradient


def loss_and_gradients(
    model: Model, weights: Sequence[Tensor], batch: Batch, team: Team
) -> tuple[Tensor, list[Gradient]]:
    """For the team's whole batch, of which `batch` is this member's part."""
    touched: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def gather(table: Tensor, ids: Tensor) -> Tensor:
        touched[table] = ids, table.detach().index_select(0, ids).requires_grad_()
        return touched[table][1]

    by_rows = model.settings.row_updates
    loss = model.unchecked_loss(*batch, gather if by_rows or team.size > 1 else None)
    leaves = [touched[weight][1] if weight in touched else weight for weight in weights]
    found = dict(zip(weights, torch.autograd.grad(loss, leaves, materialize_grads=True), strict=True))
    loss = loss.detach()
    gradients: dict[Tensor, Gradient] = dict(found)
    if team.size > 1:
        dense, statistics = [weight for weight in weights if weight not in touched], list(model.buffers())
        loss, *means = team.average([loss, *(found[weight] for weight in dense), *statistics])
        gradients.update(zip(dense, means, strict=False))
        for statistic, mean in zip(statistics, means[len(dense) :], strict=True):
            statistic.copy_(mean)
    for table, (ids, _) in touched.items():
        values = found[table] if team.size == 1 else found[table] / team.size
        rows = RowGradient(team.concatenate(ids), team.concatenate(values))
        gradients[table] = rows if by_rows else torch.zeros_like(table).index_add_(0, *rows)
    return loss, list(gradients.values())


def gradient_norm(gradients: Sequence[Gradient]) -> float:
    summed = [sum_repeats(*each)[1] if isinstance(each, RowGradient) else each for each in gradients]
    return float(torch.stack([torch.linalg.vector_norm(each, dtype=torch.float64) for each in summed]).norm())
