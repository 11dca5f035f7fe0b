"""A trained model with its graph: what `train` returns and `load_run` opens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fastkge import prediction
from fastkge.breakdown import breakdown
from fastkge.data import Graph
from fastkge.devices import out_of_memory_advice, resolve_device
from fastkge.errors import UserError
from fastkge.evaluation import RankingTask, rank_metrics
from fastkge.models import Model, build_model
from fastkge.runs.folder import RunFolder
from fastkge.runs.progress import EpochMetrics
from fastkge.settings import Settings, parse_settings
from fastkge.team import ALONE, Team
from fastkge_kernels import Backend, running_seconds


@dataclass(eq=False)
class Run:
    model: Model
    graph: Graph
    history: list[EpochMetrics] = field(default_factory=list, repr=False)
    result: dict[str, Any] = field(default_factory=dict)
    """What `fastkge train --json` prints."""

    @property
    def settings(self) -> Settings:
        return self.model.settings

    def evaluate(self, split: str = "test", details: bool = False, team: Team = ALONE) -> dict[str, Any]:
        """Filtered metrics over both directions; with `details`, also by direction, class and relation."""
        if split not in ("test", "valid"):
            raise UserError(f"split must be test or valid, not {split!r}")
        triples = getattr(self.graph, split)
        if not len(triples):
            raise UserError(f"the graph has no {split} triples")
        started = running_seconds()
        with out_of_memory_advice("evaluate on a device with more, such as --device cpu"):
            ranks = RankingTask(triples, self.graph, self.model.device, team).ranks(self.model)
        metrics = {**rank_metrics(ranks), "eval_seconds": running_seconds() - started}
        return {**metrics, **breakdown(ranks, triples, self.graph)} if details else metrics

    def predict(
        self,
        *,
        head: str | None = None,
        relation: str,
        tail: str | None = None,
        top: int = 10,
        keep_known: bool = False,
    ) -> list[dict[str, Any]]:
        """The best tails of (head, relation, ?) or heads of (?, relation, tail), as `{"entity", "score"}`.

        Answers that stand in the graph are left out. With `keep_known` they stay, and `"known"` marks them.
        """
        return prediction.predict(self.model, self.graph, head, relation, tail, top, keep_known)

    def score(self, triples: Iterable[Sequence[str]]) -> list[float]:
        """The logit of each (head, relation, tail), with the tail as the answer."""
        return prediction.score_labels(self.model, self.graph, triples)

    def predict_file(
        self, queries: str | Path, out: str | Path, *, top: int = 10, keep_known: bool = False, **reading: Any
    ) -> tuple[int, int]:
        """Answer a file of queries into a .tsv or .parquet, row for row. Returns (rows, unanswered rows)."""
        from fastkge.batch_prediction import predict_file

        return predict_file(self.model, self.graph, queries, out, top, keep_known, **reading)

    def write_embeddings(self, out: str | Path, format: str = "numpy") -> None:
        """Write entity and relation vectors with their labels into the new folder `out`."""
        from fastkge.embeddings import write_embeddings

        write_embeddings(self.model, self.graph, out, format)

    def export(self, out: str | Path) -> None:
        """Write an ONNX export, checked against this model, into the new folder `out`."""
        from fastkge.exporting import export

        export(self.model, self.graph, out)


def load_run(
    path: str | Path, *, device: str = "auto", backend: Backend = "auto", model: type[Model] | None = None
) -> Run:
    """Open a run with its best weights. A model class of your own must be passed again as `model`."""
    folder = RunFolder(path)
    settings = parse_settings(folder.settings().model_dump() | {"device": device, "backend": backend})
    target = resolve_device(device, backend)
    graph, metrics = folder.graph(), folder.metrics()
    with torch.random.fork_rng(devices=[]):
        built = build_model(settings, len(graph.entities), len(graph.relations), model)
    built.load_state_dict(folder.weights())
    return Run(built.to(target).eval(), graph, metrics["history"], metrics["result"])
