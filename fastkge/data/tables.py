"""Tables whose columns have types: Parquet, Arrow, DataFrames, arrays and lists."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastkge.data.columns import is_header, pick_columns
from fastkge.data.files import File
from fastkge.data.layout import TableOptions
from fastkge.data.rows import BATCH_ROWS, TEXT, make_batch, shown
from fastkge.errors import UserError

logger = logging.getLogger(__name__)

_LABEL_TYPES = (
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_string_view,
    pa.types.is_binary,
    pa.types.is_large_binary,
    pa.types.is_integer,
    pa.types.is_null,
)
_PYTHON_KINDS = ("O", "S", "U", "T")  # NumPy's objects and strings, which are converted value by value
_CONVERT = "Labels are text or integers: convert the others to the text that you want."


def read_parquet(file: File, options: TableOptions) -> Iterator[pa.RecordBatch]:
    import pyarrow.parquet

    with file.open() as stream:
        try:
            parquet = pyarrow.parquet.ParquetFile(stream)
            # pandas stores an index as further columns.
            names = [name for name in parquet.schema_arrow.names if not name.startswith("__index_level_")]
            picks = pick_columns(names, True, options.columns, options.queries, str(file))
            wanted = [names[pick] for pick in picks if pick is not None]
            row = 1
            for batch in parquet.iter_batches(BATCH_ROWS, columns=wanted, use_threads=False):
                columns = [None if pick is None else batch[names[pick]] for pick in picks]
                yield _batch(columns, row, str(file))
                row += len(batch)
        except (pa.ArrowException, KeyError) as error:
            raise UserError(f"Cannot read {file} as Parquet: {error}") from error


def read_memory(source: Any, options: TableOptions, where: str) -> Iterator[pa.RecordBatch]:
    """The rows of a DataFrame, an Arrow table, an array or an iterable of triples."""
    if hasattr(source, "iloc") and source.ndim == 2:
        names = [str(name) for name in source.columns]
        yield from _read_columns(names, [source.iloc[:, i] for i in range(len(names))], options, where)
    elif hasattr(source, "__arrow_c_stream__") and not hasattr(source, "iloc"):
        table = pa.table(source)
        yield from _read_columns(table.column_names, table.columns, options, where)
    elif isinstance(source, np.ndarray) and source.dtype.names:
        names = list(source.dtype.names)
        yield from _read_columns(names, [source[name] for name in names], options, where)
    elif hasattr(source, "__array__") and np.ndim(source) == 2:
        array = np.asarray(source)
        if array.dtype.kind in _PYTHON_KINDS:
            yield from _read_rows((row.tolist() for row in array), options, where)
        else:
            positions = [str(place + 1) for place in range(array.shape[1])]
            yield from _read_columns(positions, list(array.T), options, where)
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        yield from _read_rows(iter(source), options, where)
    else:
        raise UserError(
            f"Cannot load a graph from {where}. Pass a name, a path, a table or a list of triples."
        )


def _read_columns(
    names: Sequence[str], columns: Sequence[Any], options: TableOptions, where: str
) -> Iterator[pa.RecordBatch]:
    picks = pick_columns(names, True, options.columns, options.queries, where)
    picked = [columns[pick] for pick in picks if pick is not None]
    for start in range(0, len(picked[0]), BATCH_ROWS):
        parts = [getattr(column, "iloc", column)[start : start + BATCH_ROWS] for column in picked]
        batch = _batch(parts, start + 1, where)
        if start == 0 and picks == (0, 1, 2) and _recurs(names[1], batch["relation"]):
            logger.warning(
                "%s: the column names %s look like a triple, and are not read as one.", where, shown(names)
            )
        yield batch


def _recurs(name: str, column: pa.Array) -> bool:
    return not name.isdigit() and len(name) > 1 and pc.equal(column, name).true_count > 0


def _read_rows(rows: Iterator[Any], options: TableOptions, where: str) -> Iterator[pa.RecordBatch]:
    """Rows that are sequences, perhaps below a row of column names, or dicts."""
    peeked = list(islice(rows, 1))
    if not peeked:
        return
    first, start = peeked[0], 1
    _check_row(first, None, f"{where}, row 1")
    names = [str(name) for name in first]
    keys = list(first if isinstance(first, Mapping) else range(len(first)))
    header = options.header
    if header is None:
        header = is_header(names, options.columns, queries=False) and max(map(len, names)) > 1
    if header and not isinstance(first, Mapping):
        logger.warning("%s, row 1: %s is read as the names of the columns.", where, shown(names))
        peeked, start = [], 2
    picks = pick_columns(names, header or isinstance(first, Mapping), options.columns, False, where)

    rows = chain(peeked, rows)
    while chunk := list(islice(rows, BATCH_ROWS)):
        for number, row in enumerate(chunk, start):
            if type(row) not in (tuple, list) or len(row) != len(keys):
                _check_row(row, len(keys), f"{where}, row {number}")
        try:
            columns = [[row[keys[pick]] for row in chunk] for pick in picks if pick is not None]
        except (LookupError, TypeError) as error:
            raise UserError(f"{where}: every row must have the first row's keys, {shown(keys)}.") from error
        yield _batch(columns, start, where)
        start += len(chunk)


def _check_row(row: Any, width: int | None, where: str) -> None:
    if isinstance(row, str | bytes) or not (isinstance(row, Sequence | Mapping) or np.ndim(row) == 1):
        raise UserError(f"{where}: expected a (head, relation, tail), but got {shown([row])[1:-1]}.")
    if width not in (None, len(row)):
        raise UserError(f"{where}: expected {width} values like the first row, but got {shown(list(row))}.")


def _batch(columns: Sequence[Any], first_row: int, where: str) -> pa.RecordBatch:
    cells = [None if column is None else _text(column, first_row, where) for column in columns]
    return make_batch(cells, first_row + np.arange(len(columns[1])))


def _text(column: Any, first_row: int, where: str) -> pa.Array:
    """A column as strings. Floats are refused: 7.0 may have been `7`, `007` or `7.0`."""
    try:
        if isinstance(column, list) or getattr(getattr(column, "dtype", None), "kind", None) in _PYTHON_KINDS:
            values = column.to_numpy(object, na_value=None) if hasattr(column, "iloc") else column
            values = values if isinstance(values, list) else values.tolist()
            labels = [
                v if type(v) is str else _label(v, row, where) for row, v in enumerate(values, first_row)
            ]
            return pa.array(labels, TEXT)
        if not isinstance(column, pa.Array | pa.ChunkedArray):
            column = pa.array(column)
        if isinstance(column, pa.ChunkedArray):
            column = column.combine_chunks()
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if column.null_count == len(column):
            return pa.nulls(len(column), TEXT)
        if not any(is_type(column.type) for is_type in _LABEL_TYPES):
            gaps = f" and lacks {column.null_count:,} values" if column.null_count else ""
            raise UserError(f"{where}: a column has the type {column.type}{gaps}. {_CONVERT}")
        return column.cast(TEXT)
    except (pa.ArrowException, UnicodeError) as error:
        raise UserError(f"{where}: a column cannot be read as text ({error}). {_CONVERT}") from error


def _label(value: object, row: int, where: str) -> str | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str | int | np.integer) and not isinstance(value, bool):
        return str(value)
    raise UserError(f"{where}, row {row}: {shown([value])[1:-1]} is a {type(value).__name__}. {_CONVERT}")
