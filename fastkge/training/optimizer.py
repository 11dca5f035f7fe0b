"""Fused Adam whose whole state, learning rates included, lives in device tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from fastkge.models import Model
from fastkge.settings import Settings

_ENTITY_ROWS = "entities.rows"


def rate_factors(settings: Settings, steps: Tensor, horizon: int) -> Tensor:
    """The share of `lr` at each of the 0-based `steps`, in a run of `horizon` steps."""
    if settings.schedule == "constant":
        return torch.ones_like(steps, dtype=torch.float32)
    warmup = max(1, round(settings.warmup * horizon))
    return torch.minimum((steps + 1) / warmup, (horizon - steps) / (horizon - warmup + 1)).clamp(min=0)


class Adam:
    """The state exists from the start, so a CUDA graph and a checkpoint always see the same tensors."""

    def __init__(self, model: Model, steps_per_epoch: int) -> None:
        self._settings = settings = model.settings
        named = {name: weight for name, weight in model.named_parameters() if weight.numel()}
        self.parameters = list(named.values())
        self.names = list(named)
        self.state = {
            f"{moment}.{name}": torch.zeros((), device=weight.device)
            if moment == "steps"
            else torch.zeros_like(weight)
            for moment in ("mean", "square", "steps")
            for name, weight in named.items()
        }
        factors = [settings.entity_lr_factor if name == _ENTITY_ROWS else 1.0 for name in named]
        distinct = sorted(set(factors))
        self._groups = [[index for index, own in enumerate(factors) if own == factor] for factor in distinct]
        self._peak_rates = settings.lr * torch.tensor(distinct)
        self._schedule = torch.zeros(steps_per_epoch, len(distinct), device=model.device)

    def plan_epoch(self, first_step: int, horizon: int) -> None:
        steps = torch.arange(first_step, first_step + len(self._schedule))
        self._schedule.copy_(torch.outer(rate_factors(self._settings, steps, horizon), self._peak_rates))

    @torch.no_grad()
    def update(self, gradients: Sequence[Tensor], position: Tensor) -> None:
        """One step, at the rates planned for `position` [1] of the epoch."""
        for group, rate in zip(self._groups, self._schedule.index_select(0, position)[0], strict=True):
            means, squares, steps = (
                [self.state[f"{moment}.{self.names[index]}"] for index in group]
                for moment in ("mean", "square", "steps")
            )
            adam(
                [self.parameters[index] for index in group],
                [gradients[index].contiguous() for index in group],  # the fused kernel ignores strides
                means,
                squares,
                [],
                steps,
                fused=True,
                capturable=rate.is_cuda,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=rate,
                weight_decay=0.0,
                eps=1e-8,
                maximize=False,
            )
