"""Fused AdamW whose whole state, learning rates included, lives in device tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastkge.models import Model
from fastkge.models.entity_table import without_triton
from fastkge.settings import Settings
from fastkge_kernels import Gradient, Moments, adam, row_adam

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
        for weight in named.values():
            weight.data = weight.data.contiguous()
        self.named = named
        self.parameters = list(named.values())
        self._model, self._backend = model, model.backend
        self.rounded: dict[str, Tensor] = {}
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

    def round_weights(self) -> None:
        """Call this after anything but `update` has changed the weights.

        On a CPU, `update` writes the bf16 copies that the next step multiplies. Triton rounds as it loads.
        """
        wanted = self._model.multiplied if (self._backend, self._model.precision) == ("cpu", "bf16") else ()
        self.rounded = {name: self.named[name].detach().bfloat16().requires_grad_() for name in wanted}

    def plan_epoch(self, first_step: int, horizon: int) -> None:
        steps = torch.arange(first_step, first_step + len(self._schedule))
        self._schedule.copy_(torch.outer(rate_factors(self._settings, steps, horizon), self._peak_rates))

    @torch.no_grad()
    def update(self, gradients: Sequence[Gradient], position: Tensor) -> None:
        """One step, at the rates planned for `position` [1] of the epoch."""
        decay, names = self._settings.weight_decay, list(self.named)
        for group, rate in zip(self._groups, self._schedule.index_select(0, position)[0], strict=True):
            whole = []
            for index in group:
                weight, moments, gradient = self.parameters[index], self._moments[index], gradients[index]
                dense, ids, rows = gradient
                by_rows = self._settings.row_updates and dense is None and weight is not self._model.relations
                if by_rows and ids is not None:
                    row_adam(weight, moments, ids, rows, rate, weight_decay=decay, backend=self._backend)
                else:
                    whole.append((weight, moments, gradient, self.rounded.get(names[index])))
            if whole:
                weights, states, grads, rounded = zip(*whole, strict=True)
                backend = without_triton(self._backend)
                adam(weights, states, grads, rate, weight_decay=decay, rounded=rounded, backend=backend)
