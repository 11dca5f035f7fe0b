"""A file of queries in, and one row of answers out for each of its rows."""

import csv
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fastkge.atomic import staged
from fastkge.data import Graph, read_queries
from fastkge.errors import UserError
from fastkge.evaluation import known_answers
from fastkge.models import Model
from fastkge.prediction import top_answers, triple_scores

_ROLES = ("head", "relation", "tail")
_ANSWERS_AT_ONCE = 1 << 17
_TEXT = pa.large_string()
# A spreadsheet runs a cell that starts so. Matching earlier apostrophes keeps the escape reversible.
_FORMULA = r"^('*[=+\-@\t\r])"


def predict_file(
    model: Model,
    graph: Graph,
    queries: str | Path,
    out: str | Path,
    top: int,
    keep_known: bool,
    **reading: Any,
) -> tuple[int, int]:
    """`out` is a .tsv, a .parquet, or `-` for TSV on standard output. Returns (rows, unanswered rows)."""
    if Path(out).exists() and Path(queries).exists() and Path(out).samefile(queries):
        raise UserError("--out is the file of queries: choose another")
    top = min(top, model.num_entities)
    fields = {"entity": _TEXT, "score": pa.float32()} | ({"known": pa.bool_()} if keep_known else {})
    schema = pa.schema(
        dict.fromkeys([*_ROLES, "error"], _TEXT)
        | {"score": pa.float32()}
        | {f"{name}_{place + 1}": kind for place in range(top) for name, kind in fields.items()}
    )
    rows = unanswered = 0
    size = max(1, _ANSWERS_AT_ONCE // max(top, 1))
    with _writer(out, schema) as write:
        for batch in read_queries(queries, **reading):
            for start in range(0, len(batch), size):
                answers = pa.record_batch(
                    _answer(model, graph, batch.slice(start, size), top, keep_known), schema=schema
                )
                write(answers)
                rows += len(answers)
                unanswered += len(answers) - answers["error"].null_count
    return rows, unanswered


def _answer(model: Model, graph: Graph, batch: pa.RecordBatch, top: int, keep_known: bool) -> list[pa.Array]:
    labels = [batch[role].cast(_TEXT) for role in _ROLES]
    ids = np.stack(
        [(graph.relations if role == "relation" else graph.entities).ids(batch[role]) for role in _ROLES], 1
    )
    given = np.stack([np.asarray(column.is_valid()) for column in labels], 1)
    unknown = given & (ids < 0)
    errors = pa.array([f"unknown {role}" for role in _ROLES], _TEXT).take(
        pa.array(unknown.argmax(1), mask=~unknown.any(1))
    )
    errors = pc.coalesce(batch["problem"].cast(_TEXT), errors)
    sound = np.asarray(errors.is_null())

    whole = sound & given.all(1)
    scores = np.zeros(len(batch), np.float32)
    if whole.any():
        scores[whole] = triple_scores(model, ids[whole])

    asked = sound & ~whole
    best = np.zeros((len(batch), top), np.float32)
    found = np.full((len(batch), top), -1)
    known = np.zeros((len(batch), top), bool)
    if asked.any():
        heads, relations, tails = ids[asked].T
        query = np.maximum(heads, tails), np.where(heads < 0, relations + model.num_relations, relations)
        best[asked], found[asked] = top_answers(model, graph, *query, top, keep_known)
        if keep_known:
            known[asked] = known_answers(graph).holds(*query, found[asked])

    columns = [*labels, errors, pa.array(scores, mask=~whole)]
    for place, absent in enumerate((found < 0).T):
        columns += [
            graph.entities.array.take(pa.array(found[:, place], mask=absent)),
            pa.array(best[:, place], mask=absent),
        ]
        columns += [pa.array(known[:, place], mask=absent)] * keep_known
    return columns


@contextmanager
def _writer(out: str | Path, schema: pa.Schema) -> Iterator[Callable[[pa.RecordBatch], object]]:
    suffix = Path(out).suffix.lower()
    if out == "-":
        yield _tsv_writer(sys.stdout, schema)
    elif suffix == ".tsv":
        with staged(Path(out)) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            yield _tsv_writer(file, schema)
    elif suffix == ".parquet":
        with staged(Path(out)) as partial, pq.ParquetWriter(partial, schema) as writer:
            yield writer.write_batch
    else:
        raise UserError(f"--out must end in .tsv or .parquet, but is {out}")


def _tsv_writer(file: TextIO, schema: pa.Schema) -> Callable[[pa.RecordBatch], object]:
    # Told to end rows with a line feed, the csv module would leave a carriage return in a cell unquoted.
    writer = csv.writer(SimpleNamespace(write=lambda row: file.write(row[:-2] + "\n")), csv.excel_tab)
    writer.writerow(schema.names)

    def cells(column: pa.Array) -> Any:
        if column.type != _TEXT:
            return column.cast(_TEXT).to_pylist()
        if file.isatty():  # a terminal would obey control characters
            column = pc.replace_substring_regex(column, r"\p{Cc}", "\ufffd")
        return pc.replace_substring_regex(column, _FORMULA, r"'\1").to_pylist()

    return lambda batch: writer.writerows(zip(*map(cells, batch.columns), strict=True))
