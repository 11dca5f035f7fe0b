"""Fused AdamW whose whole state, learning rates included, lives in device tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from fastkge.models import Model
from fastkge.settings import Settings
from fastkge.training.gradients import Gradient, RowGradient
from fastkge_kernels import Moments, row_adam
from fastkge_kernels.row_adam.moments import BETA1, BETA2, EPSILON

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
        self._backend = model.backend
        self._moments = [
            Moments(torch.zeros_like(weight), torch.zeros_like(weight), torch.zeros((), device=weight.device))
            for weight in self.parameters
        ]
        self.state = {
            f"{field}.{name}": tensor
            for name, moments in zip(named, self._moments, strict=True)
            for field, tensor in moments._asdict().items()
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
    def update(self, gradients: Sequence[Gradient], position: Tensor) -> None:
        """One step, at the rates planned for `position` [1] of the epoch."""
        decay = self._settings.weight_decay
        for group, rate in zip(self._groups, self._schedule.index_select(0, position)[0], strict=True):
            dense = []
            for index in group:
                weight, moments, gradient = self.parameters[index], self._moments[index], gradients[index]
                if isinstance(gradient, RowGradient):
                    row_adam(weight, moments, *gradient, rate, weight_decay=decay, backend=self._backend)
                else:
                    # The fused kernel ignores strides.
                    dense.append((weight, gradient.contiguous(), *moments))
            if dense:
                weights, grads, means, squares, steps = map(list, zip(*dense, strict=True))
                adam(
                    weights, grads, means, squares, [], steps,
                    fused=True, capturable=rate.is_cuda, amsgrad=False, maximize=False,
                    lr=rate, beta1=BETA1, beta2=BETA2, eps=EPSILON,
                    weight_decay=decay, decoupled_weight_decay=True,
                )  # fmt: skip
