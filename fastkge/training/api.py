"""`fastkge.train`: from data and settings to a saved, evaluated run."""

import hashlib
import importlib.util
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from fastkge.data import Graph, load_graph, summarize
from fastkge.defaults import fit_to_graph
from fastkge.devices import out_of_memory_advice, resolve_device
from fastkge.errors import UserError
from fastkge.models import Model, build_model
from fastkge.presets import load_preset
from fastkge.runs import sealed
from fastkge.runs.folder import CHECKPOINT, CURVES, RunFolder
from fastkge.runs.run import Run
from fastkge.settings import Settings, parse_settings
from fastkge.team import Team
from fastkge.training.loop import OnEpoch, OnStep, Trainer

logger = logging.getLogger(__name__)

# These say where and for how long a run may go on, not what it learns.
_FREE_ON_RESUME = ("device", "backend", "precision", "cuda_graph", "checkpoint_seconds", "time_limit")


def train(
    data: Any = None,
    *,
    out: str | Path | None = None,
    model: str | type[Model] | None = None,
    preset: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    evaluate: bool = True,
    on_epoch: OnEpoch | None = None,
    on_step: OnStep | None = None,
    **settings: Any,
) -> Run:
    """Train a model, keep the weights that validate best, and evaluate them on the test split.

    `data` is anything that `load_graph` takes, or a function that returns it once the settings have been
    checked. Without it, a resumed run uses its stored graph and a new one `family`. `settings` are fields
    of `Settings`, and override the preset. `on_epoch` gets each epoch's metrics; `on_step` gets the steps
    done and the steps planned.

    Under torchrun, every process must call this alike. They train one model, and only the first writes
    and calls back.
    """
    chosen = (load_preset(preset) if preset else {}) | settings
    custom = model if isinstance(model, type) else None
    if model is not None:
        chosen["model"] = model.name() if isinstance(model, type) else model
    folder = None if out is None else RunFolder(out)
    if resume and (overwrite or folder is None):
        raise UserError("--resume needs --out, and cannot go with --overwrite")
    stored = folder.settings() if folder and resume and folder.has(CHECKPOINT) else None
    given = _continued(stored, chosen) if stored else parse_settings(chosen)
    device = resolve_device(given.device, given.backend, given.precision)
    team = Team.launched()

    with ExitStack() as stack:
        stack.enter_context(team.connected(device))
        stack.enter_context(
            out_of_memory_advice(
                "lower batch_size or negatives. If the entity table is too large, lower dim or set lift"
            )
        )
        if folder and team.leads and not stored:
            folder.require_vacant(overwrite)
        graph = _graph(data() if callable(data) else data, folder if stored else None)
        for note in summarize(graph).notes() if team.leads else ():
            logger.warning("%s", note)
        final = given if stored else fit_to_graph(chosen, graph)
        stack.enter_context(
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
        )
        torch.manual_seed(final.seed)
        built = build_model(final, len(graph.entities), len(graph.relations), custom).to(device)
        trainer = Trainer(built, graph, folder, team)
        if folder and team.leads:
            stack.enter_context(folder.writing())
            if not stored:
                folder.require_vacant(overwrite)  # another process may have finished while we loaded
                folder.start(final, graph)
        if folder and stored:
            trainer.resume(folder.checkpoint())
        if team.size > 1:
            start = final.model_dump_json(exclude={"device"}), graph.fingerprint(), trainer.progress.steps
            team.require_same("settings, data and checkpoint", hashlib.sha256(repr(start).encode()).digest())
        trainer.fit(*((on_epoch, on_step) if team.leads else ()))
        return _conclude(trainer, graph, evaluate)


def _continued(stored: Settings, chosen: dict[str, object]) -> Settings:
    """The stored settings, which `chosen` may repeat but not contradict."""
    before = stored.model_dump()
    if chosen.get("model", stored.model) != stored.model:
        after = before | {"model": chosen["model"]}
    else:
        after = parse_settings(before | chosen).model_dump()
    changed = [name for name in before if before[name] != after[name] and name not in _FREE_ON_RESUME]
    if changed:
        differences = "; ".join(f"{name} was {before[name]!r} and is now {after[name]!r}" for name in changed)
        raise UserError(f"cannot resume with other settings: {differences}")
    return parse_settings(after)


def _graph(data: Any, resumed: RunFolder | None) -> Graph:
    if resumed is None:
        graph = load_graph("family" if data is None else data)
    else:
        graph = resumed.graph()
        if data is not None and (given := load_graph(data)).fingerprint() != graph.fingerprint():
            raise UserError(f"cannot resume with other data: {_difference(graph, given)}")
    if not len(graph.train):
        raise UserError("the graph has no train triples")
    return graph


def _difference(stored: Graph, given: Graph) -> str:
    for part in ("entities", "relations", "train", "valid", "test"):
        before, after = getattr(stored, part), getattr(given, part)
        if len(before) != len(after):
            return f"{part} had {len(before):,} rows and now has {len(after):,}"
        if (before != after) if part in ("entities", "relations") else (before != after).any():
            break
    return f"{part} has as many rows as before, but other ones or in another order"


def _conclude(trainer: Trainer, graph: Graph, evaluate: bool) -> Run:
    model, progress = trainer.model, trainer.progress
    folder = trainer.folder if trainer.team.leads else None
    run = Run(model, graph, progress.history)
    if folder:
        folder.save_weights(model.state_dict())
    run.result = {
        **(run.evaluate("test", team=trainer.team) if evaluate and len(graph.test) else {}),
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "backend": model.backend,
        "steps": progress.steps,
        "loss": progress.loss,
        "grad_norm": progress.grad_norm,
        "train_seconds": progress.train_seconds,
    }
    if folder:
        folder.save_metrics(progress, run.result)
        if importlib.util.find_spec("matplotlib"):
            from fastkge.runs.curves import curves_png

            sealed.write_bytes(folder.path / CURVES, curves_png(progress.history))
    return run
