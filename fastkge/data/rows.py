"""The batches that every reader yields: head, relation and tail as text, the row's place, and its problem."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastkge.data.graph import ROLES

TEXT = pa.large_string()
SCHEMA = pa.schema([*((role, TEXT) for role in ROLES), ("line", pa.int64()), ("problem", pa.string())])
BATCH_ROWS = 65_536
BLANK = "the row is blank"


def make_batch(
    cells: Sequence[pa.Array | None], lines: Any, problems: pa.Array | None = None
) -> pa.RecordBatch:
    """A batch from one column a role (None where the table has none). Empty cells become null."""
    lines = np.asarray(lines, np.int64)
    columns = [pa.nulls(len(lines), TEXT) if column is None else without(column, "") for column in cells]
    problems = pa.nulls(len(lines), pa.string()) if problems is None else problems
    return pa.record_batch([*columns, lines, problems], schema=SCHEMA)


def without(column: pa.Array, text: str) -> pa.Array:
    """The column with null in place of `text`."""
    found = pc.equal(column, pa.scalar(text, TEXT))
    return pc.if_else(found, pa.scalar(None, TEXT), column) if found.true_count else column


def with_problem(batch: pa.RecordBatch, where: pa.Array, problem: str) -> pa.RecordBatch:
    """Give `problem` to the rows in the mask `where` that have none yet."""
    if not where.true_count:
        return batch
    problems = pc.coalesce(batch["problem"], pc.if_else(where, problem, pa.scalar(None, pa.string())))
    return pa.record_batch([*batch.columns[:-1], problems], schema=SCHEMA)


def shown(cells: Sequence[object]) -> str:
    """A row for a message: short, and with control characters escaped."""
    text = repr(list(cells[:12]))
    return text if len(text) <= 200 and len(cells) <= 12 else text[:200] + " ..."
