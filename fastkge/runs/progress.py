"""How far training has come: what a checkpoint holds."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

EpochMetrics = dict[str, float]
"""`epoch`, `steps`, `loss` (the epoch's mean), `train_seconds` and, if validated, `valid_mrr` and so on."""


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0  # what `time_limit` bounds: steps, validation and saving
    train_seconds: float = 0.0  # steps only
    loss: float = 0.0  # of the last step
    grad_norm: float = 0.0
    best_mrr: float = 0.0
    best_step: int = 0
    stale_validations: int = 0
    history: list[EpochMetrics] = field(default_factory=list)


class Checkpoint(NamedTuple):
    progress: Progress
    state: dict[str, Tensor]  # `Step.state()`
    best: dict[str, Tensor]  # the weights that validated best; empty before the first validation
