"""Entity vectors: a plain table, or narrow rows that LiftNet widens (Cai et al., 2024)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fastkge_kernels import Backend, LiftPlan, Precision, gather, init_lift_weights, lift

_NARROW_ROW_STD = 0.3

Fetch = Callable[[Tensor, Tensor, list[int]], Sequence[Tensor] | None]
"""Stands in for `table[ids].split(sizes)`, for a caller that wants those rows' gradients, not the table's.

It gives None for a table whose whole gradient it wants.
"""


def without_triton(backend: Backend) -> Backend:
    """For the small operations that have no Triton kernels: on a GPU they are a few stock launches."""
    return "torch" if backend == "triton" else backend


class EntityTable(nn.Module):
    """An entity is `parts` vectors of width `dim`, side by side. Lifted parts share one network."""

    def __init__(self, count: int, dim: int, parts: int, plan: LiftPlan | None, gain: float) -> None:
        super().__init__()
        self.width = parts * dim
        self.parts = parts
        self.plan = plan
        self.rows = nn.Parameter(torch.empty(count, parts * (plan.input_width if plan else dim)))
        self.filters = nn.ParameterList()
        if plan:
            layers = init_lift_weights(plan)
            self.filters.extend(weight * gain ** (1 / len(layers)) for weight in layers)
            nn.init.normal_(self.rows, std=_NARROW_ROW_STD)
        else:
            nn.init.xavier_normal_(self.rows)

    def forward(
        self, ids: Tensor | None, backend: Backend, precision: Precision, rows: Tensor | None = None
    ) -> Tensor:
        """[M, width] for the ids [M], or for the whole table; or for `rows` that were taken from it."""
        rows = self.rows if rows is None else rows
        if self.plan is None:
            return rows if ids is None else gather(rows, ids, backend=without_triton(backend))
        if ids is not None and self.parts > 1:
            ids = torch.arange(self.parts, device=ids.device).add(ids[:, None], alpha=self.parts).flatten()
        narrow = rows.view(-1, self.plan.input_width)
        wide = lift(narrow, list(self.filters), self.plan, ids, backend=backend, precision=precision)
        return wide.reshape(-1, self.width)
