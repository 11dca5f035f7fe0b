"""Epochs, validation, early stopping and checkpoints."""

import logging
import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from fastkge.data import Graph
from fastkge.errors import UserError
from fastkge.evaluation import RankingTask, rank_metrics
from fastkge.models import Model
from fastkge.runs.folder import RunFolder
from fastkge.runs.progress import Checkpoint, EpochMetrics, Progress
from fastkge.team import Team
from fastkge.training.gradients import gradient_norm
from fastkge.training.signals import Interrupted, deferred_signals
from fastkge.training.step import Step
from fastkge_kernels import running_seconds

logger = logging.getLogger(__name__)

OnEpoch = Callable[[EpochMetrics], object]
OnStep = Callable[[int, int], object]

# Saving reads back from the device, so it waits for the end of an epoch unless it is this many times overdue.
_OVERDUE = 10
# How often the schedule is fitted anew to the time that is left.
_REFITS = 100


class Trainer:
    """Trains `model` in place, and leaves it with the weights that validated best.

    Every decision rests on `progress` and `_signal`, on which a team agrees, so all members decide alike.
    """

    def __init__(self, model: Model, graph: Graph, folder: RunFolder | None, team: Team) -> None:
        self.model = model
        self.settings = settings = model.settings
        self.folder = folder
        self.team = team
        self.step = Step(model, graph, team)
        self.progress = Progress()
        self._per_epoch = self.step.batches.per_epoch
        self._planned_steps = min(settings.epochs * self._per_epoch, settings.max_steps or 1 << 62)
        self._best: dict[str, Tensor] = {}
        self._validation = None
        if settings.validate_every and len(graph.valid):
            count = min(len(graph.valid), settings.validation_triples)
            sample = graph.valid[np.linspace(0, len(graph.valid) - 1, count).astype(np.int64)]
            self._validation = RankingTask(sample, graph, model.device, team)
        self._saved_at = -math.inf
        self._saved_step = 0
        self._signal = 0

    def resume(self, checkpoint: Checkpoint) -> None:
        self.progress, self._best = checkpoint.progress, checkpoint.best
        self.step.begin_epoch(self.progress.steps // self._per_epoch, self._horizon())
        self.step.restore(checkpoint.state)
        self._saved_step = self.progress.steps

    def fit(self, on_epoch: OnEpoch | None = None, on_step: OnStep | None = None) -> Progress:
        self._began, self._ticked = self.progress.seconds, running_seconds()
        with deferred_signals() as self._received:
            while not self._finished() and not self._signal:
                self._train_epoch(on_step)
                if self.progress.steps % self._per_epoch and not self._finished():
                    continue
                metrics = self._close_epoch()
                if self.progress.seconds - self._saved_at >= self.settings.checkpoint_seconds:
                    self._save()
                if on_epoch:
                    try:
                        on_epoch(metrics)
                    except BaseException:
                        self._save()
                        raise
                self._tick()
            self._save()
        self.step.gradients = []
        self.step.buffers.release()
        if self._signal:
            saved = f"; --resume continues from {self.folder.path}" if self.folder else ""
            raise Interrupted(self._signal, f"stopped after step {self.progress.steps}{saved}")
        if self._best:
            self.model.load_state_dict(self._best)
        self.model.eval()
        return self.progress

    def _train_epoch(self, on_step: OnStep | None) -> None:
        """Steps up to the end of the epoch, or to a reason to stop or to save."""
        progress, limit = self.progress, self.settings.time_limit
        epoch, position = divmod(progress.steps, self._per_epoch)
        horizon = self._horizon()
        if position == 0:
            self.step.begin_epoch(epoch, horizon)
        started = fitted = self._tick()
        patience = _OVERDUE * self.settings.checkpoint_seconds
        overdue = max(self._saved_at, self._began) + patience if self.folder else math.inf
        while True:
            self.step()
            progress.steps += 1
            if on_step:
                on_step(progress.steps, horizon)
            now = self._tick()
            if progress.steps % self._per_epoch == 0 or self._finished() or self._signal or now >= overdue:
                break
            if limit and now - fitted > limit / _REFITS:
                horizon, fitted = self._horizon(), now
                self.step.optimizer.plan_epoch(epoch * self._per_epoch, horizon)
        progress.loss = float(self.step.loss)
        progress.grad_norm = gradient_norm(self.step.optimizer.parameters, self.step.gradients)
        progress.train_seconds += self._tick() - started
        self._require_finite()
        if progress.steps % self._per_epoch and not self._finished():
            self._save()

    def _close_epoch(self) -> EpochMetrics:
        progress = self.progress
        epoch = -(-progress.steps // self._per_epoch)
        loss = float(self.step.loss_sum / self.step.position)
        metrics: EpochMetrics = {"epoch": epoch, "steps": progress.steps, "loss": loss}
        whole = progress.steps % self._per_epoch == 0
        # The last weights are validated only if there are earlier ones to compare them with.
        if self._validation and (
            (whole and epoch % self.settings.validate_every == 0) or (self._finished() and self._best)
        ):
            found = rank_metrics(self._validation.ranks(self.model))
            metrics |= {f"valid_{name}": value for name, value in found.items() if name != "queries"}
            progress.stale_validations += 1
            if found["mrr"] > progress.best_mrr:
                progress.best_mrr, progress.best_step, progress.stale_validations = (
                    found["mrr"],
                    progress.steps,
                    0,
                )
                self._best = {
                    name: value.to("cpu", copy=True) for name, value in self.model.state_dict().items()
                }
        metrics["train_seconds"] = progress.train_seconds
        progress.history.append(metrics)
        logger.info("%s", metrics)
        return metrics

    def _tick(self) -> float:
        """Agree on the seconds that the run has taken, which are returned, and on whether a signal came."""
        now, signal = running_seconds(), self._received[0] if self._received else 0
        self.progress.seconds, agreed = self.team.largest(self.progress.seconds + now - self._ticked, signal)
        self._ticked, self._signal = now, int(agreed)
        return self.progress.seconds

    def _finished(self) -> bool:
        progress, settings = self.progress, self.settings
        return (
            progress.steps >= self._planned_steps
            or progress.seconds >= (settings.time_limit or math.inf)
            or 0 < settings.patience <= progress.stale_validations
        )

    def _horizon(self) -> int:
        """The step at which the run is expected to end."""
        progress, limit = self.progress, self.settings.time_limit
        if not limit or not progress.steps:
            return self._planned_steps
        return min(self._planned_steps, math.ceil(progress.steps * limit / progress.seconds))

    def _require_finite(self) -> None:
        values = [self.step.loss_sum, *self.model.state_dict().values()]
        if not (math.isfinite(self.progress.grad_norm) and all(value.sum().isfinite() for value in values)):
            kept = f"; the checkpoint of step {self._saved_step} is intact" if self._saved_step else ""
            raise UserError(
                f"the loss or the weights became NaN or infinite by step {self.progress.steps}{kept}. "
                f"Lower lr (now {self.settings.lr})"
            )

    def _save(self) -> None:
        if self.folder and self.progress.steps > self._saved_step:
            if self.team.leads:
                self.folder.save_checkpoint(Checkpoint(self.progress, self.step.state(), self._best))
            self._saved_step = self.progress.steps
        self._saved_at = self.progress.seconds
