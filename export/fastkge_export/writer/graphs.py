"""model.onnx and top_k.onnx, which read their weights from one file."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fastkge_export.folder import SCORES, TOP_K, WEIGHTS
from fastkge_export.writer.builder import Builder, integers
from fastkge_export.writer.metrics import METRICS

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_IR_VERSION = 8  # the oldest that has the opset
# Shapes and axes must stay in the graph, where shape inference reads them.
_INLINE_BYTES = 256
# Of entity vectors that are widened, or subtracted from a query, in one step. malloc returns blocks of this
# size to the system; smaller ones that are left over from widening at load stay with the process.
_CHUNK_NUMBERS = 1 << 23


@dataclass(frozen=True)
class Parts:
    """A model, as the writer sees it."""

    rows: NDArray[np.float32]  # [N, stored width]
    widen: ir.Graph | None  # rows [M, stored width] → vectors [M, width]; None for a plain table
    width: int
    encode: ir.Graph  # vectors [B, width], relation ids [B] → queries [B, width] and perhaps normals
    relation_ids: int  # 2R
    metric: str
    offset: NDArray[np.float32] | None  # [N], added to each entity's score

    @property
    def cached_bytes(self) -> int:
        """Of all entity vectors, which a runtime widens, slices or packs at load if it may."""
        return len(self.rows) * self.width * self.rows.itemsize


def write_graphs(parts: Parts, folder: Path) -> None:
    op = Builder("fastkge")
    model = ir.Model(op.graph, ir_version=_IR_VERSION, producer_name="fastkge")
    scores = _scores(op, parts)
    op.output(scores, "scores", _FLOAT, ["batch", len(parts.rows)])
    ir.external_data.unload_from_model(model, folder, WEIGHTS, size_threshold_bytes=_INLINE_BYTES)
    ir.save(model, folder / SCORES)

    op.graph.outputs.clear()
    scores.name = "all_scores"
    _top_k(op, scores)
    ir.save(model, folder / TOP_K)


def _scores(op: Builder, parts: Parts) -> ir.Value:
    def vectors(rows: ir.Value) -> ir.Value:
        return rows if parts.widen is None else op.inline(parts.widen, rows)[0]

    count = len(parts.rows)
    entity, relation = _ids(op, "entity", count), _ids(op, "relation", parts.relation_ids)
    table = op.constant(parts.rows, "entity_rows")
    queries, *normals = op.inline(parts.encode, vectors(op("Gather", table, entity)), relation)

    # Chunks are written out rather than looped over: each is then a constant expression, which a runtime can
    # widen once at load, or else on each run in the memory of one chunk.
    chunked = parts.widen is not None or parts.metric == "l1"
    step = math.ceil(_CHUNK_NUMBERS / parts.width) if chunked else count
    columns = []
    for first in range(0, count, step):
        rows = table if step >= count else op("Slice", table, integers(first), integers(first + step))
        offset = None if parts.offset is None else op.constant(parts.offset[first : first + step], "offset")
        columns.append(METRICS[parts.metric](op, queries, next(iter(normals), None), vectors(rows), offset))
    return columns[0] if len(columns) == 1 else op("Concat", *columns, axis=1)


def _ids(op: Builder, name: str, count: int) -> ir.Value:
    """An input of ids. `Gather` would count a negative one from the end, so that is moved out of range."""
    ids = op.input(name, _INT64, ["batch"])
    return op("Where", op("Less", ids, integers(0)), integers(count), ids)


def _top_k(op: Builder, scores: ir.Value) -> None:
    k = op.input("k", _INT64, [1])
    known = op.input("known", _INT64, ["pairs", 2])
    # An input that is also an initializer is optional.
    known.const_value = ir.tensor(np.empty((0, 2), np.int64), name="known")
    op.graph.register_initializer(known)
    lowest = op("Expand", -np.inf, op("Shape", known, end=1))
    best, ids = op.node("TopK", [op("ScatterND", scores, known, lowest), k], 2, {})
    op.output(best, "scores", _FLOAT, ["batch", "top"])
    op.output(ids, "ids", _INT64, ["batch", "top"])
