"""Export to ONNX: a model is taken apart for the writer, and the result is checked against it."""

import copy
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from fastkge.atomic import new_folder
from fastkge.data import Graph
from fastkge.errors import UserError
from fastkge.evaluation import evaluating
from fastkge.models import Model
from fastkge_export import ExportError, Predictor
from fastkge_export.folder import complete_folder
from fastkge_kernels import scores

if TYPE_CHECKING:
    from fastkge_export.writer.graphs import Parts

_TRACED_BATCH = 3
_CHECKED_BATCH = 8
_CHECKED_TOP = 10
_CHECKED_ROWS = 4096  # a lifted table is never widened whole
_CHECKED_CACHE_BYTES = 1 << 27
_TOLERANCE = 1e-4  # times a query's largest score, where that exceeds 1


def export(model: Model, graph: Graph, out: str | Path) -> None:
    """Write the new folder `out`, which appears only once ONNX Runtime has matched `model` on it."""
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UserError(f"export needs {', '.join(missing)}: install fastkge with its onnx or onnx-gpu extra")
    from fastkge_export.writer.graphs import write_graphs

    sizes = len(graph.entities), len(graph.relations)
    if sizes != (model.num_entities, model.num_relations):
        raise UserError(
            f"the model has {model.num_entities} entities and {model.num_relations} relations, "
            f"but the graph has {sizes[0]} and {sizes[1]}"
        )
    for name, weight in model.state_dict().items():
        if weight.isnan().any():
            raise UserError(f"the model's {name} holds NaN")
    try:
        with new_folder(out) as folder, evaluating(model):
            parts = _take_apart(_traceable(model))
            write_graphs(parts, folder)
            triples = np.concatenate([graph.train, graph.valid, graph.test])
            complete_folder(folder, graph.entities, graph.relations, triples, parts.cached_bytes)
            _check(model, Predictor(folder, "cpu", max_cached_bytes=_CHECKED_CACHE_BYTES))
    except ExportError as error:
        raise UserError(str(error)) from error


class _Encoder(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, entity: Tensor, relation: Tensor) -> list[Tensor]:
        queries = self.model.encode(entity, self.model.relation_rows(relation))
        return [tensor for tensor in (queries.vectors, queries.normals) if tensor is not None]


class _Widener(nn.Module):
    """The entity table's network, applied to the rows that it is given."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.table = model.entities

    def forward(self, rows: Tensor) -> Tensor:
        vectors: Tensor = self.table(None, "reference", "fp32", rows)
        return vectors


def _traceable(model: Model) -> Model:
    """A twin on the CPU that runs stock operators. It shares the weights that are there already."""
    weights = {id(weight): nn.Parameter(weight.detach().cpu(), False) for weight in model.parameters()}
    twin = copy.deepcopy(model, weights).cpu().float()
    twin.settings = model.settings.model_copy(update={"backend": "reference"})
    return twin


def _take_apart(model: Model) -> "Parts":
    from fastkge_export.writer.graphs import Parts
    from fastkge_export.writer.tracing import trace

    ids = torch.zeros(_TRACED_BATCH, dtype=torch.int64)
    table, queries = model.entities, model.queries(ids, ids)
    bias = torch.zeros(model.num_entities) if model.bias is None else model.bias
    offset = bias + queries.margin
    return Parts(
        rows=table.rows.numpy(),
        widen=trace(_Widener(model).eval(), table.rows[ids]) if table.plan else None,
        width=table.width,
        encode=trace(_Encoder(model).eval(), model.embed(ids), ids),
        relation_ids=2 * model.num_relations,
        metric=queries.metric,
        offset=offset.numpy() if offset.any() else None,
    )


def _check(model: Model, predictor: Predictor) -> None:
    """Compare both graphs with the model, at two batch sizes other than the traced one."""
    entities, relations = (
        np.linspace(0, count - 1, _CHECKED_BATCH, dtype=np.int64)
        for count in (model.num_entities, 2 * model.num_relations)
    )
    queries = model.queries(*(torch.from_numpy(ids).to(model.device) for ids in (entities, relations)))
    columns = [
        scores(queries, model.embed(ids), bias=None if model.bias is None else model.bias[ids]).cpu()
        for ids in torch.arange(model.num_entities, device=model.device).split(_CHECKED_ROWS)
    ]
    expected = torch.cat(columns, dim=1).numpy()
    if not np.isfinite(expected).all():
        raise UserError("the model gives scores that are not finite")
    best, ids = predictor.top_k(entities[:1], relations[:1], _CHECKED_TOP, keep_known=True)
    differences = [
        predictor.scores(entities, relations) - expected,
        best - np.take_along_axis(expected[:1], ids, 1),
        best + np.sort(-expected[:1])[:, :_CHECKED_TOP],
    ]
    allowed = _TOLERANCE * np.abs(expected).max(1, keepdims=True, initial=1)
    for difference in map(np.abs, differences):
        if not (difference <= allowed[: len(difference)]).all():
            raise UserError(
                f"the export's scores differ from PyTorch's by up to {difference.max():.3g}, so nothing was "
                "written. In evaluation mode, a query must depend on its own entity and relation alone"
            )
