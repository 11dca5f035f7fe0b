"""Entity and relation vectors, written with their labels."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from fastkge.atomic import new_folder
from fastkge.data import Graph, Labels
from fastkge.errors import UserError
from fastkge.evaluation import evaluating
from fastkge.models import Model

_ROWS = 16_384  # a lifted table is never widened whole

Chunks = Iterable[NDArray[np.float32]]


def write_embeddings(model: Model, graph: Graph, out: str | Path, format: str) -> None:
    writers = {"numpy": _write_numpy, "parquet": _write_parquet}
    if format not in writers:
        raise UserError(f"format must be numpy or parquet, not {format!r}")
    count = model.num_relations
    tables: dict[str, tuple[Labels, Callable[[torch.Tensor], torch.Tensor], int]] = {
        "entities": (graph.entities, model.embed, 0),
        "relations": (graph.relations, model.relation_rows, 0),
        "inverse_relations": (graph.relations, model.relation_rows, count),
    }
    with new_folder(out) as folder, evaluating(model):
        for name, (labels, fetch, first) in tables.items():
            ids = torch.arange(first, first + len(labels), device=model.device)
            writers[format](folder / name, labels, (fetch(part).cpu().numpy() for part in ids.split(_ROWS)))


def _write_numpy(stem: Path, labels: Labels, chunks: Chunks) -> None:
    stem.with_suffix(".json").write_text(json.dumps(list(labels)), encoding="utf-8")
    with stem.with_suffix(".npy").open("wb") as file:
        for chunk in chunks:
            if not file.tell():
                header = np.lib.format.header_data_from_array_1_0(np.ascontiguousarray(chunk))
                np.lib.format.write_array_header_1_0(file, header | {"shape": (len(labels), chunk.shape[1])})
            file.write(chunk.tobytes())


def _write_parquet(stem: Path, labels: Labels, chunks: Chunks) -> None:
    schema = pa.schema({"label": labels.array.type, "embedding": pa.list_(pa.float32())})
    with pq.ParquetWriter(stem.with_suffix(".parquet"), schema, use_dictionary=False) as writer:
        for index, chunk in enumerate(chunks):
            vectors = pa.FixedSizeListArray.from_arrays(chunk.ravel(), chunk.shape[1])
            writer.write_table(pa.table([labels.array.slice(index * _ROWS, _ROWS), vectors], schema=schema))
